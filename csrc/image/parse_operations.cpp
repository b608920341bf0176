// The operations of vision/, and the steps of vision/_stock/plan.py.
#include "parse.h"

#include <cstring>
#include <string_view>

namespace spdl_nodes::image {
namespace {

// An operation or a step is a tuple of its name and its arguments.
std::string_view name_of(PyObject* tuple) {
  return checked(PyUnicode_AsUTF8(checked(PyTuple_GetItem(tuple, 0))));
}

void parse_arguments(PyObject* tuple, const char* format, auto*... out) {
  const char* skipped_name;
  checked(PyArg_ParseTuple(tuple, format, &skipped_name, out...));
}

// These are converters for the format "O&".

int to_fill(PyObject* object, void* out) {
  Fill& fill = *static_cast<Fill*>(out);
  return PyArg_Parse(object, "(bbbb)", &fill[0], &fill[1], &fill[2], &fill[3]);
}

int to_border(PyObject* object, void* out) {
  Border& border = *static_cast<Border*>(out);
  int mode = 0;
  const int parsed = PyArg_Parse(object, "(iO&)", &mode, to_fill, &border.fill);
  border.mode = static_cast<PaddingMode>(mode);
  return parsed;
}

int to_sampling(PyObject* object, void* out) {
  Sampling& sampling = *static_cast<Sampling*>(out);
  int kind = 0;
  const int parsed = PyArg_Parse(object, "(iO&)", &kind, to_fill, &sampling.fill);
  sampling.interpolation = static_cast<Interpolation>(kind);
  return parsed;
}

template <typename Pair>
int to_pair(PyObject* object, void* out) {
  auto& [first, second] = *static_cast<Pair*>(out);
  return PyArg_Parse(object, "(dd)", &first, &second);
}

template <typename Pair>
int to_optional(PyObject* object, void* out) {
  if (object == Py_None) return 1;
  return to_pair<Pair>(object, &static_cast<std::optional<Pair>*>(out)->emplace());
}

Adjustment to_adjustment(int kind) {
  require(kind >= 0 && kind < kAdjustments, "unknown adjustment");
  return static_cast<Adjustment>(kind);
}

Operation parse_augmentation(PyObject* tuple, const std::vector<Paint>& paints) {
  const std::string_view name = name_of(tuple);
  const auto parse = [&](const char* format, auto*... out) {
    parse_arguments(tuple, format, out...);
  };
  const auto range = to_pair<Range>;
  int number = 0, flag = 0;

  if (name == "random_affine") {
    RandomAffine affine;
    parse("sO&O&O&O&O&O&O&", range, &affine.degrees, to_pair<Point>, &affine.translate, range,
          &affine.scale, range, &affine.shear_x, range, &affine.shear_y, to_optional<Point>,
          &affine.center, to_sampling, &affine.sampling);
    return affine;
  }
  if (name == "random_rotation") {
    RandomRotation rotation;
    parse("sO&pO&O&", range, &rotation.degrees, &flag, to_optional<Point>, &rotation.center,
          to_sampling, &rotation.sampling);
    rotation.expand = flag;
    return rotation;
  }
  if (name == "color_jitter") {
    ColorJitter jitter;
    const auto optional = to_optional<Range>;
    parse("sO&O&O&O&", optional, &jitter.ranges[0], optional, &jitter.ranges[1], optional,
          &jitter.ranges[2], optional, &jitter.ranges[3]);
    return jitter;
  }
  if (name == "random_adjustment") {
    double amount, probability;
    parse("sidd", &number, &amount, &probability);
    return RandomAdjustment{to_adjustment(number), amount, probability};
  }
  if (name == "convert_channels") {
    parse("si", &number);
    return ConvertChannels{checked_channels(number)};
  }
  if (name == "gaussian_blur") {
    GaussianBlur blur;
    parse("s(ii)O&", &blur.kernel.width, &blur.kernel.height, range, &blur.sigma);
    return blur;
  }
  if (name == "auto_augment") {
    AutoAugment augment;
    const char* magnitudes;
    Py_ssize_t bytes;
    parse("siy#pO&", &augment.count, &magnitudes, &bytes, &flag, to_sampling, &augment.sampling);
    augment.shifts_by_fraction = flag;
    augment.bins = int(bytes / sizeof(double) / AutoAugment::kMoves);
    require(augment.bins > 0, "each move needs a magnitude");
    augment.magnitudes.resize(augment.bins * AutoAugment::kMoves);
    std::memcpy(augment.magnitudes.data(), magnitudes, augment.magnitudes.size() * sizeof(double));
    return augment;
  }
  if (name == "random_erasing") {
    RandomErasing erasing;
    parse("sdO&O&O&i", &erasing.probability, range, &erasing.scale, range, &erasing.ratio, to_fill,
          &erasing.fill, &number);
    if (number >= 0) erasing.paint = paints.at(number);
    return erasing;
  }
  if (name == "cutout") {
    Cutout cutout;
    parse("siO&", &cutout.side, to_fill, &cutout.fill);
    return cutout;
  }
  require(name == "random_apply", "unknown operation");
  RandomApply apply;
  parse("sdi", &apply.probability, &apply.count);
  return apply;
}

}  // namespace

Operation parse_operation(PyObject* tuple, const std::vector<Paint>& paints) {
  const std::string_view name = name_of(tuple);
  const auto parse = [&](const char* format, auto*... out) {
    parse_arguments(tuple, format, out...);
  };
  Size size;
  int kind = 0, flag = 0;
  const auto filter = [&] { return Filter{static_cast<Interpolation>(kind), flag != 0}; };

  if (name == "resize") {
    parse("s(ii)(ip)", &size.height, &size.width, &kind, &flag);
    return Resize{size, filter()};
  }
  if (name == "resize_to_fit") {
    int short_side, max_long_side;
    parse("sii(ip)", &short_side, &max_long_side, &kind, &flag);
    return ResizeToFit{short_side, max_long_side, filter()};
  }
  if (name == "center_crop") {
    parse("s(ii)", &size.height, &size.width);
    return CenterCrop{size};
  }
  if (name == "crop") {
    Rect rect;
    parse("siiii", &rect.y, &rect.x, &rect.height, &rect.width);
    return Crop{rect};
  }
  if (name == "random_crop") {
    int left, top, right, bottom;
    Border border;
    parse("s(ii)(iiii)pO&", &size.height, &size.width, &left, &top, &right, &bottom, &flag,
          to_border, &border);
    return RandomCrop{size, left, top, right, bottom, flag != 0, border};
  }
  if (name == "random_resized_crop") {
    double scale[2], ratio[2];
    parse("s(ii)(dd)(dd)(ip)", &size.height, &size.width, &scale[0], &scale[1], &ratio[0],
          &ratio[1], &kind, &flag);
    return RandomResizedCrop{size, scale[0], scale[1], ratio[0], ratio[1], filter()};
  }
  if (name == "center_square") {
    double ratio;
    parse("sd", &ratio);
    return CenterSquare{ratio};
  }
  if (name == "pad") {
    Pad pad;
    parse("s(iiii)O&", &pad.left, &pad.top, &pad.right, &pad.bottom, to_border, &pad.border);
    return pad;
  }
  if (name == "random_horizontal_flip" || name == "random_vertical_flip") {
    double probability;
    parse("sd", &probability);
    if (name == "random_vertical_flip") return RandomVerticalFlip{probability};
    return RandomHorizontalFlip{probability};
  }
  return parse_augmentation(tuple, paints);
}

void extend_by_step(Plan& plan, PyObject* tuple) {
  const std::string_view name = name_of(tuple);
  if (name == "crop") {
    Rect rect;
    int mode;
    Fill fill = {};
    parse_arguments(tuple, "siiiii(bbb)", &rect.y, &rect.x, &rect.height, &rect.width, &mode,
                    &fill[0], &fill[1], &fill[2]);
    require(rect.width > 0 && rect.height > 0, "the crop is empty");
    return plan.crop(rect, {static_cast<PaddingMode>(mode), fill});
  }
  if (name == "resize") {
    int height, width, kind, arithmetic;
    parse_arguments(tuple, "siiii", &height, &width, &kind, &arithmetic);
    require(width > 0 && height > 0, "the resized image is empty");
    const Filter filter = {static_cast<Interpolation>(kind), true,
                           static_cast<Arithmetic>(arithmetic)};
    return plan.resize(width, height, filter);
  }
  if (name == "adjust") {
    int kind;
    double amount;
    parse_arguments(tuple, "sid", &kind, &amount);
    return plan.adjust(to_adjustment(kind), amount);
  }
  if (name == "blur") {
    Size kernel;
    double sigma;
    parse_arguments(tuple, "s(ii)d", &kernel.width, &kernel.height, &sigma);
    return plan.blur(kernel, sigma);
  }
  if (name == "warp") {
    Matrix m;
    Sampling sampling;
    parse_arguments(tuple, "s(dddddd)O&", &m.xx, &m.xy, &m.x0, &m.yx, &m.yy, &m.y0, to_sampling,
                    &sampling);
    return plan.warp(m, sampling);
  }
  if (name == "rotate") {
    double angle;
    std::optional<Point> center;
    Sampling sampling;
    parse_arguments(tuple, "sdO&O&", &angle, to_optional<Point>, &center, to_sampling, &sampling);
    return plan.rotate(angle, center, false, sampling);
  }
  if (name == "flip_vertical") return plan.flip_vertical();
  require(name == "flip_horizontal", "unknown step");
  plan.flip_horizontal();
}

}  // namespace spdl_nodes::image
