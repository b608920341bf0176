// The module spdl_nodes.io._native_text. Its stub describes the functions.
#include "../python_module.h"

#include <cstring>

#include "csv.h"
#include "records.h"

namespace spdl_nodes::text {
namespace {

[[noreturn]] void fail(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError();
}

Grammar grammar_of(PyObject* tuple) {
  Grammar grammar;
  int kind, is_big_endian, skips_blank, skips_spaces;
  checked(PyArg_ParseTuple(tuple, "iippiip", &kind, &grammar.unit, &is_big_endian, &skips_blank,
                           &grammar.delimiter, &grammar.quote, &skips_spaces));
  require(kind >= 0 && kind <= int(Kind::kWhole), "no such kind of record");
  grammar.kind = Kind(kind), grammar.is_big_endian = is_big_endian;
  grammar.skips_blank = skips_blank, grammar.skips_spaces = skips_spaces;
  return grammar;
}

Bytes bytes_of(PyObject* object) {
  if (!PyBytes_Check(object)) fail(PyExc_TypeError, "expected bytes");
  return {PyBytes_AS_STRING(object), size_t(PyBytes_GET_SIZE(object))};
}

Bytes utf8_of(PyObject* text) {
  Py_ssize_t size;
  const char* data = checked(PyUnicode_AsUTF8AndSize(text, &size));
  return {data, size_t(size)};
}

Reference tuple_of(PyObject* sequence) { return Reference(checked(PySequence_Tuple(sequence))); }

Reference str_of(Bytes utf8) {
  return Reference(checked(PyUnicode_DecodeUTF8(utf8.data(), utf8.size(), nullptr)));
}

void append(const Reference& list, const Reference& item) {
  checked(PyList_Append(list.get(), item.get()) == 0);
}

// Little data is not worth the wait to get the GIL back.
template <typename Work>
void without_gil(Bytes data, Work work) {
  const WithoutGil unlocked(data.size() >= 1 << 16);
  work();
}

PyObject* split_blocks(PyObject* arguments) {
  PyObject *object, *rules;
  int sequel;
  Py_ssize_t block_bytes, longest;
  checked(PyArg_ParseTuple(arguments, "OO!inn", &object, &PyTuple_Type, &rules, &sequel,
                           &block_bytes, &longest));
  const Bytes data = bytes_of(object);
  const Grammar grammar = grammar_of(rules);
  Split found;
  without_gil(data, [&] { found = split(data, grammar, Sequel(sequel), block_bytes, longest); });
  const char* table = found.blocks.empty() ? "" : reinterpret_cast<char*>(found.blocks.data());
  return Py_BuildValue("y#LLi", table, Py_ssize_t(found.blocks.size() * sizeof(Block)),
                       (long long)found.offset, (long long)found.line, int(found.stop));
}

PyObject* pick_texts(PyObject* arguments) {
  PyObject *part_list, *wanted_list, *rules;
  const char* encoding;
  checked(PyArg_ParseTuple(arguments, "OOO!s", &part_list, &wanted_list, &PyTuple_Type, &rules,
                           &encoding));
  const Reference parts = tuple_of(part_list), wanted = tuple_of(wanted_list);
  const Grammar grammar = grammar_of(rules);
  const bool is_utf8 = Bytes(encoding) == "utf-8";
  Reference texts(checked(PyList_New(0)));
  for (Py_ssize_t part = 0; part < PyTuple_GET_SIZE(parts.get()); ++part) {
    const Bytes data = bytes_of(PyTuple_GET_ITEM(parts.get(), part));
    const Reference numbers = tuple_of(checked(PyTuple_GetItem(wanted.get(), part)));
    with_scanner(data, grammar, true, [&](auto scanner) {
      Record record = {};
      for (Py_ssize_t i = 0, current = -1; i < PyTuple_GET_SIZE(numbers.get()); ++i) {
        const Py_ssize_t number = PyLong_AsSsize_t(PyTuple_GET_ITEM(numbers.get(), i));
        require(number >= 0 && number >= current, "the numbers must ascend");
        for (; current < number; ++current) {
          if (!scanner.next(record)) fail(PyExc_IndexError, "the block has too few records");
        }
        const Bytes raw = data.substr(record.start, record.end - record.start);
        append(texts, is_utf8 ? str_of(raw)
                              : Reference(checked(
                                    PyUnicode_Decode(raw.data(), raw.size(), encoding, nullptr))));
      }
    });
  }
  return texts.release();
}

PyObject* join_records(PyObject* arguments) {
  PyObject *object, *rules;
  Py_ssize_t first, stop;
  checked(PyArg_ParseTuple(arguments, "OO!nn", &object, &PyTuple_Type, &rules, &first, &stop));
  const Bytes data = bytes_of(object);
  Scanner<1> scanner(data, grammar_of(rules), true);
  // Each record but the last gives up at least a byte for its line end.
  PyObject* joined = checked(PyBytes_FromStringAndSize(nullptr, data.size() + 1));
  char *const start = PyBytes_AS_STRING(joined), *out = start;
  without_gil(data, [&] {
    Record record;
    for (Py_ssize_t number = 0; number < stop && scanner.next(record); ++number) {
      if (number < first) continue;
      out = std::copy(data.data() + record.start, data.data() + record.end, out);
      *out++ = '\n';
    }
  });
  checked(_PyBytes_Resize(&joined, out - start) == 0);
  return Py_BuildValue("NO", joined, scanner.is_regular() ? Py_True : Py_False);
}

PyObject* csv_fields(PyObject* arguments) {
  PyObject *text, *rules;
  checked(PyArg_ParseTuple(arguments, "UO!", &text, &PyTuple_Type, &rules));
  const Grammar grammar = grammar_of(rules);
  std::vector<Field> fields;
  std::string room;
  const Quoting quoting = split_fields(utf8_of(text), grammar, fields);
  const Reference values(checked(PyList_New(0)));
  for (const Field& field : fields) append(values, str_of(unescaped(field, grammar, room)));
  return Py_BuildValue("Oi", values.get(), int(quoting));
}

struct Column {
  Py_ssize_t place;
  PyObject *name, *convert;
  // 'i' or 'f' if digits, with a sign and for 'f' a point, mean what they do to Python.
  int shortcut;
};

// Returns nothing if the text is not that simple.
Reference plain_number(Bytes text, bool is_float) {
  constexpr size_t kMostChars = 30, kMostDigits = 18;
  const Bytes digits = text.substr(text.starts_with('-'));
  size_t points = 0;
  uint64_t whole = 0;
  for (const char character : digits) {
    if (character != '.' && (character < '0' || character > '9')) return nullptr;
    points += character == '.';
    whole = whole * 10 + (character - '0');
  }
  if (points > is_float || points == digits.size()) return nullptr;
  if (digits.size() > (is_float ? kMostChars : kMostDigits)) return nullptr;
  if (!is_float) {
    const int64_t value = whole;
    return Reference(checked(PyLong_FromLongLong(text[0] == '-' ? -value : value)));
  }
  char terminated[kMostChars + 2] = {};
  text.copy(terminated, text.size());
  const double value = PyOS_string_to_double(terminated, nullptr, nullptr);
  checked(value != -1 || !PyErr_Occurred());
  return Reference(checked(PyFloat_FromDouble(value)));
}

// Returns nothing if the column's function refuses the text.
Reference value_of(Bytes text, const Column& column) {
  if (column.convert == Py_None) return str_of(text);
  if (text.empty()) return Reference(Py_NewRef(Py_None));
  if (column.shortcut == 'i' || column.shortcut == 'f') {
    if (Reference number = plain_number(text, column.shortcut == 'f')) return number;
  }
  Reference value(PyObject_CallOneArg(column.convert, str_of(text).get()));
  if (!value) checked(PyErr_ExceptionMatches(PyExc_ValueError)), PyErr_Clear();
  return value;
}

PyObject* csv_rows(PyObject* arguments) {
  PyObject *text_list, *rules, *specs;
  Py_ssize_t named, least, most;
  checked(PyArg_ParseTuple(arguments, "OO!(nnn)O!", &text_list, &PyTuple_Type, &rules, &named,
                           &least, &most, &PyTuple_Type, &specs));
  const Reference texts = tuple_of(text_list), blank(checked(PyDict_New()));
  const Grammar grammar = grammar_of(rules);
  std::vector<Column> columns(PyTuple_GET_SIZE(specs));
  for (size_t i = 0; i < columns.size(); ++i) {
    Column& column = columns[i];
    checked(PyArg_ParseTuple(PyTuple_GET_ITEM(specs, i), "nUOC", &column.place, &column.name,
                             &column.convert, &column.shortcut));
    require(column.place >= 0 && column.place < least, "no such field");
    checked(PyDict_SetItem(blank.get(), column.name, Py_None) == 0);
  }
  Reference rows(checked(PyList_New(0)));
  std::vector<Field> fields;
  std::string room;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(texts.get()); ++i) {
    const Bytes text = utf8_of(PyTuple_GET_ITEM(texts.get(), i));
    if (split_fields(text, grammar, fields) != Quoting::kGood) break;
    const Py_ssize_t width = fields.size();
    if (width < least || width > most) break;
    for (Py_ssize_t spare = std::max<Py_ssize_t>(named, 0); spare < width; ++spare) {
      if (fields[spare].text.find_first_not_of(' ') != Bytes::npos) return rows.release();
    }
    const Reference row(checked(PyDict_Copy(blank.get())));  // It never has to grow.
    for (const Column& column : columns) {
      const Reference value = value_of(unescaped(fields[column.place], grammar, room), column);
      if (!value) return rows.release();
      checked(PyDict_SetItem(row.get(), column.name, value.get()) == 0);
    }
    append(rows, row);
  }
  return rows.release();
}

PyObject* int64_bytes(PyObject* arguments) {
  PyObject* sequence;
  checked(PyArg_ParseTuple(arguments, "O", &sequence));
  const Reference numbers = tuple_of(sequence);
  const Py_ssize_t count = PyTuple_GET_SIZE(numbers.get());
  Reference packed(checked(PyByteArray_FromStringAndSize(nullptr, count * sizeof(int64_t))));
  char* const out = PyByteArray_AS_STRING(packed.get());
  for (Py_ssize_t i = 0; i < count; ++i) {
    const int64_t number = PyLong_AsLongLong(PyTuple_GET_ITEM(numbers.get(), i));
    checked(number != -1 || !PyErr_Occurred());
    std::memcpy(out + i * sizeof number, &number, sizeof number);
  }
  return packed.release();
}

PyMethodDef methods[] = {
    {"split_blocks", entry_point<split_blocks>, METH_VARARGS, nullptr},
    {"pick_texts", entry_point<pick_texts>, METH_VARARGS, nullptr},
    {"join_records", entry_point<join_records>, METH_VARARGS, nullptr},
    {"csv_fields", entry_point<csv_fields>, METH_VARARGS, nullptr},
    {"csv_rows", entry_point<csv_rows>, METH_VARARGS, nullptr},
    {"int64_bytes", entry_point<int64_bytes>, METH_VARARGS, nullptr},
    {},
};

}  // namespace
}  // namespace spdl_nodes::text

PyMODINIT_FUNC PyInit__native_text() {
  return spdl_nodes::define_module<spdl_nodes::text::methods>("_native_text");
}
