#include <filesystem>
#include <fstream>

#include "core/base/cgroup.h"
#include "core/base/names.h"
#include "core/base/text.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

TEST(Escape, CharactersThatBreakOrReverseALineAreShownAsBytes) {
  // NOLINTBEGIN(misc-misleading-bidirectional)
  EXPECT_EQ(Escape("a\u2028b\u202Ec\u2066d\u200Fe\u0085"),
            R"(a\xe2\x80\xa8b\xe2\x80\xaec\xe2\x81\xa6d\xe2\x80\x8fe\xc2\x85)");
  // NOLINTEND(misc-misleading-bidirectional)
  const std::string ordinary = "é 報酬 שכר \u2027\u202F 👩\u200D🔬";
  EXPECT_EQ(Escape(ordinary), ordinary);
}

class Cgroups : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::filesystem::path& file, std::string_view text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }
  int64_t Limit() const { return CgroupMemoryLimit(root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + RandomId();
};

TEST_F(Cgroups, TheLowestLimitOfTheGroupAndItsParentsCounts) {
  EXPECT_EQ(Limit(), INT64_MAX);
  Write("proc/self/cgroup", "0::/job/step:1/task\n");
  Write("sys/fs/cgroup/job/step:1/task/memory.max", "max\n");
  Write("sys/fs/cgroup/other/memory.max", "1\n");
  EXPECT_EQ(Limit(), INT64_MAX);
  Write("sys/fs/cgroup/job/step:1/memory.max", "3000\n");
  Write("sys/fs/cgroup/job/memory.max", "2000\n");
  EXPECT_EQ(Limit(), 2000);
}

TEST_F(Cgroups, AContainerThatSeesItsPathOnTheHostFindsItsLimitAtTheTop) {
  Write("proc/self/cgroup", "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/abc\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  EXPECT_EQ(Limit(), 5000);
  Write("sys/fs/cgroup/memory/docker/memory.limit_in_bytes", "4000\n");
  EXPECT_EQ(Limit(), 4000);
}

}  // namespace
}  // namespace tdserve
