#include "csv.h"

namespace spdl_nodes::text {

Quoting split_fields(Bytes record, const Grammar& grammar, std::vector<Field>& fields) {
  const char delimiter = char(grammar.delimiter), quote = char(grammar.quote);
  const size_t size = record.size();
  fields.clear();
  for (size_t at = 0;; ++at) {
    while (grammar.skips_spaces && at < size && record[at] == ' ') ++at;
    if (grammar.quote < 0 || at == size || record[at] != quote) {
      const size_t end = std::min(record.find(delimiter, at), size);
      fields.push_back({record.substr(at, end - at), false});
      at = end;
    } else {
      const size_t start = at + 1;
      bool has_escapes = false;
      at = record.find(quote, start);
      while (at < size - 1 && record[at + 1] == quote) {
        has_escapes = true;
        at = record.find(quote, at + 2);
      }
      fields.push_back({record.substr(start, at - start), has_escapes});
      if (at == Bytes::npos) return Quoting::kUnclosed;
      for (++at; at < size && record[at] != delimiter; ++at) {
        if (record[at] != ' ') return Quoting::kTextAfterQuote;
      }
    }
    if (at == size) return Quoting::kGood;
  }
}

Bytes unescaped(const Field& field, const Grammar& grammar, std::string& room) {
  if (!field.has_escapes) return field.text;
  room.clear();
  for (size_t at = 0; at < field.text.size();) {
    const size_t quote = std::min(field.text.find(char(grammar.quote), at), field.text.size());
    room += field.text.substr(at, quote + 1 - at);
    at = quote + 2;
  }
  return room;
}

}  // namespace spdl_nodes::text
