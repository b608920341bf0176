// Stands in for libFuzzer, so that the tests need no clang. Standard input holds the inputs, each
// after its 32-bit size. Prints how many it has run.
#include <cstdint>
#include <cstdio>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main() {
  int count = 0;
  for (uint32_t size; std::fread(&size, sizeof size, 1, stdin) == 1; ++count) {
    std::vector<uint8_t> input(size);
    if (size && std::fread(input.data(), size, 1, stdin) != 1) return 1;
    LLVMFuzzerTestOneInput(input.data(), size);
  }
  std::printf("%d\n", count);
}
