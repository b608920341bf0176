#include "records.h"

namespace spdl_nodes::text {

Split split(Bytes data, const Grammar& grammar, Sequel sequel, size_t block_bytes, size_t longest) {
  return with_scanner(data, grammar, sequel == Sequel::kEnd, [&](auto scanner) {
    Split result;
    Block block = {};
    for (Record record; scanner.next(record);) {
      if (record.end - record.start > longest) {
        result.offset = record.start, result.line = record.line, result.stop = Stop::kTooLong;
        break;
      }
      if (!block.count++) block.start = record.start, block.line = record.line;
      block.end = scanner.offset();
      if (size_t(block.end - block.start) < block_bytes) continue;
      result.blocks.push_back(block);
      block = {};
    }
    if (result.stop == Stop::kNone) {
      result.offset = scanner.offset(), result.line = scanner.line();
      // What is left also holds a line end, or the white space after a record.
      constexpr size_t kSlack = 1 << 16;
      if (const size_t left = data.size() - result.offset; left > kSlack && left - kSlack > longest) {
        result.stop = Stop::kTooLong;
      } else if (sequel == Sequel::kEnd && grammar.kind == Kind::kJsonArray &&
                 !scanner.is_closed()) {
        result.stop = Stop::kUnclosed;
      }
    }
    if (block.count && sequel == Sequel::kMore && result.stop == Stop::kNone) {
      result.offset = block.start, result.line = block.line;
    } else if (block.count) {
      result.blocks.push_back(block);
    }
    return result;
  });
}

}  // namespace spdl_nodes::text
