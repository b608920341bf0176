// The fields of one CSV record, in UTF-8.
#pragma once

#include <string>

#include "records.h"

namespace spdl_nodes::text {

struct Field {
  // Without its quotes. If it `has_escapes`, each quote in it is still doubled.
  Bytes text;
  bool has_escapes;
};

enum class Quoting { kGood, kUnclosed, kTextAfterQuote };

// Replaces `fields`. After bad quoting, the last one is the field at fault.
Quoting split_fields(Bytes record, const Grammar& grammar, std::vector<Field>& fields);

// Returns the field's value, which may lie in `room`.
Bytes unescaped(const Field& field, const Grammar& grammar, std::string& room);

}  // namespace spdl_nodes::text
