#include "example.h"

namespace spdl_nodes::formats::example {
namespace {

enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

[[noreturn]] void fail_damaged() {
  fail("The record is cut off or is not a tf.train.Example; parse it with its own message type");
}

uint64_t take_varint(Bytes& bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < std::min<size_t>(bytes.size(), 10); ++i) {
    const uint8_t byte = bytes[i];
    value |= uint64_t(byte & 127) << 7 * i;
    if (byte < 128) {
      bytes.remove_prefix(i + 1);
      return value;
    }
  }
  fail_damaged();
}

struct Field {
  uint64_t number;
  int type;
  Bytes body;

  bool is(uint64_t wanted) const {
    if (number == wanted && type != kDelimited) fail_damaged();
    return number == wanted;
  }
};

Field take_field(Bytes& bytes) {
  const uint64_t tag = take_varint(bytes);
  const int type = tag & 7;
  uint64_t size = type == kFixed32 ? 4 : 8;
  if (type == kDelimited) {
    size = take_varint(bytes);
  } else if (type == kVarint) {
    Bytes after = bytes;
    take_varint(after);
    size = bytes.size() - after.size();
  } else if (type != kFixed32 && type != kFixed64) {
    fail_damaged();
  }
  if (tag < 8 || size > bytes.size()) fail_damaged();
  const Field field = {tag >> 3, type, bytes.substr(0, size)};
  bytes.remove_prefix(size);
  return field;
}

void add_integers(Bytes varints, std::string& numbers) {
  const size_t count =
      std::count_if(varints.begin(), varints.end(), [](uint8_t b) { return b < 128; });
  size_t at = numbers.size();
  numbers.resize(at + 8 * count);
  for (; at < numbers.size(); at += 8) {
    const uint64_t value = take_varint(varints);
    std::memcpy(&numbers[at], &value, 8);
  }
  if (!varints.empty()) fail_damaged();
}

// Numbers come packed, or one a field.
void add_values(Bytes list, Feature& feature) {
  while (!list.empty()) {
    const Field field = take_field(list);
    if (field.number != 1) continue;
    const bool packed = field.type == kDelimited;
    if (feature.kind == Kind::kBytes && packed) {
      feature.strings.push_back(field.body);
    } else if (feature.kind == Kind::kInt64 && (packed || field.type == kVarint)) {
      add_integers(field.body, feature.numbers);
    } else if (feature.kind == Kind::kFloat && (packed || field.type == kFixed32) &&
               field.body.size() % 4 == 0) {
      feature.numbers += field.body;
    } else {
      fail_damaged();
    }
  }
}

void add_lists(Bytes message, Feature& feature) {
  while (!message.empty()) {
    const Field list = take_field(message);
    if (!list.is(1) && !list.is(2) && !list.is(3)) continue;
    if (Kind(list.number) != feature.kind) feature = {feature.name, Kind(list.number), {}, {}};
    add_values(list.body, feature);
  }
}

Feature read_map_entry(Bytes entry) {
  Feature feature;
  while (!entry.empty()) {
    const Field field = take_field(entry);
    if (field.is(1)) feature.name = field.body;
    if (field.is(2)) add_lists(field.body, feature);
  }
  return feature;
}

}  // namespace

std::vector<Feature> parse(Bytes bytes) {
  std::vector<Feature> features;
  while (!bytes.empty()) {
    Field field = take_field(bytes);
    // An Example has one field. Skipping others would pass any message off as an empty Example.
    if (field.is(2)) {
      fail(
          "The record is a tf.train.SequenceExample or another message, not a tf.train.Example; "
          "parse it with its own message type");
    }
    if (!field.is(1)) fail_damaged();
    while (!field.body.empty()) {
      const Field entry = take_field(field.body);
      if (!entry.is(1)) fail_damaged();
      features.push_back(read_map_entry(entry.body));
    }
  }
  return features;
}

}  // namespace spdl_nodes::formats::example
