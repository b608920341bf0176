// A decoded video frame, still in its Y, Cb and Cr planes.
#pragma once

#include "../yuv_matrix.h"
#include "render.h"

namespace spdl_nodes::image {

struct Picture {
  // Above 8 bits a sample is a uint16, and so counts as two channels.
  View planes[3];
  // The pixels that one chroma sample covers: 1 or 2 each way.
  Size chroma_cell;
  int bits;
  spdl_nodes::Matrix matrix;
  bool full_range;
  int orientation;  // As in EXIF.
  // The video's size when upright. A frame of another size is scaled to it first.
  Size shown;

  Size size() const { return planes[0].size(); }
};

// Like `render_items`. A resize that comes first is done on 8-bit planes, so that only the pixels
// of the result are converted.
void render_picture(const Plan& plan, const Picture& picture, int channels, Table table, void* out,
                    Scratch& scratch);

}  // namespace spdl_nodes::image
