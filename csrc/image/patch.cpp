#include "patch.h"

#include "random.h"

namespace spdl_nodes::image {
namespace {

template <typename Item>
void paint_items(const Patch& patch, int width, int channels, Item* out) {
  const auto [rect, paint, seed] = patch;
  const Item* items = static_cast<const Item*>(paint.items);
  Random random(seed, 0);
  for (int y = rect.y; y < rect.y + rect.height; ++y) {
    Item* to = out + (size_t(y) * width + rect.x) * channels;
    for (int x = 0; x < rect.width; ++x) {
      uint64_t bits = random.bits();
      for (int c = 0; c < channels; ++c, bits >>= 16) {
        *to++ = items[c * paint.count + (bits & (paint.count - 1))];
      }
    }
  }
}

}  // namespace

void paint_patch(const Patch& patch, int width, int channels, size_t item_bytes, void* out) {
  if (item_bytes == 2) return paint_items(patch, width, channels, static_cast<uint16_t*>(out));
  paint_items(patch, width, channels, static_cast<uint32_t*>(out));
}

}  // namespace spdl_nodes::image
