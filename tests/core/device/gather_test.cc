#include "core/device/gather.h"

#include <sys/mman.h>

#include <ATen/ops/stack.h>

#include "core/memory/memory.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

class GatherTest : public DeviceTest {};
ON_EACH_DEVICE(GatherTest);

TEST_P(GatherTest, RowsOfAnyLengthComeFromManyStorages) {
  for (const int64_t row_bytes : {1, 3, 8, 12, 4096, 70'001}) {
    std::vector<at::Tensor> sources;
    std::vector<at::Tensor> expected;
    std::vector<int64_t> addresses;
    for (int64_t i = 0; i < 40; ++i) {
      const at::Tensor rows = Counting({3, row_bytes}).mul(i + 1).remainder(251).to(at::kByte);
      sources.push_back(rows.to(device()));
      expected.push_back(rows[i % 3]);
      addresses.push_back(AddressOf(sources.back()) + (i % 3 * row_bytes));
    }
    const at::Tensor gathered = Allocate({40, row_bytes}, at::kByte, device()).value();
    RowGather gather;
    gather.Add(gathered, addresses);
    gather.Flush();
    EXPECT_TRUE(gathered.cpu().equal(at::stack(expected))) << row_bytes;
  }
}

// The simulated device has a kernel of its own for this. On the host it is libtorch's, which would
// crash here if it touched anything between the rows.
TEST(GatherAt, LibtorchReadsOnlyTheRowsThatAreNamed) {
  constexpr int64_t kRowBytes = 1 << 20;
  const std::vector<char> on_heap(kRowBytes, 1);
  void* const mapped =
      mmap(nullptr, kRowBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memset(mapped, 2, kRowBytes);
  static std::array<char, kRowBytes> in_program;  // Terabytes from the others.
  in_program.fill(3);
  AddressRange range;
  std::vector<int64_t> starts;
  for (const void* row : std::array<const void*, 3>{on_heap.data(), mapped, in_program.data()})
    range.Cover(starts.emplace_back(reinterpret_cast<int64_t>(row)), kRowBytes);
  for (int64_t& start : starts) start -= range.begin;
  const at::Tensor rows = at::zeros({3, kRowBytes}, at::kByte);
  GatherAt(range, HostTensor(starts), rows);
  munmap(mapped, kRowBytes);
  EXPECT_TRUE(rows.equal(Counting({3, 1}, at::kByte).add(1).expand({3, kRowBytes})));
}

}  // namespace
}  // namespace tdserve
