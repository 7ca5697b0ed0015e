#include "tdserve/safetensors.h"

#include <unistd.h>

#include <bit>
#include <fstream>
#include <sstream>

#include <absl/strings/str_replace.h>

#include "tests/support/random_tree.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

class Safetensors : public DeviceTest {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path path() const { return folder_ / "td.safetensors"; }

  std::string Saved(const TensorDict& td) const {
    EXPECT_OK(SaveSafetensors(td, path()));
    return (std::ostringstream() << std::ifstream(path()).rdbuf()).str();
  }

  absl::StatusOr<TensorDict> Load(const std::string& content) const {
    std::ofstream(path()) << content;
    return LoadSafetensors(path(), device());
  }

  absl::StatusOr<TensorDict> LoadPlain(const std::string& header, const std::string& data) const {
    const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
    return Load(std::string(length.data(), 8) + header + data);
  }

 private:
  std::filesystem::path folder_ = testing::TempDir() + absl::StrCat("tdserve-files-", getpid());
};
ON_EACH_DEVICE(Safetensors);

TEST_P(Safetensors, RandomTreesRoundTrip) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    RandomTrees random(seed, {});
    const TensorDict td = random.Tree(random.BatchSize());
    EXPECT_SAME(Load(Saved(OnDevice(td))), td) << "seed " << seed;
  }
}

TEST_P(Safetensors, KeysThatWouldCollideInTheFileStayApart) {
  const TensorDict td = Dict({{"a.b", Scalar(1)},
                              {{"a", "b"}, Scalar(2)},
                              {"a.b#1", Scalar(3)},
                              {"__metadata__", Scalar(4)}});
  EXPECT_SAME(Load(Saved(td)), td);
}

TEST_P(Safetensors, AFileCutOffAnywhereIsRefused) {
  const std::string whole = Saved(Dict({{"x", Counting({3})}}));
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_ERROR(Load(whole.substr(0, length)), kMalformed, "td.safetensors: the file is cut off");
  }
  EXPECT_ERROR(Load(whole + "x"), kMalformed, "too long");
}

TEST_P(Safetensors, DamageAndNewerFormatsAreRefused) {
  const std::string whole = Saved(Dict({{"x", Counting({3})}}, {3}));
  EXPECT_ERROR(Load(whole.substr(0, whole.size() - 1) + "\1"), kMalformed,
               R"(tensor "x" is damaged)");
  EXPECT_ERROR(Load(absl::StrReplaceAll(whole, {{"DTYPE_INT64", "DTYPE_INT32"}})), kMalformed,
               "manifest is damaged");
  EXPECT_ERROR(Load(absl::StrReplaceAll(whole, {{R"(version\":1)", R"(version\":2)"}})), kMalformed,
               "format version 2");
}

TEST_P(Safetensors, PlainFilesLoadFlatOrSayWhatIsWrong) {
  const auto header = [](std::string_view dtype, std::string_view shape, std::string_view offsets) {
    return absl::StrCat(R"({"a.b":{"dtype":")", dtype, R"(","shape":)", shape,
                        R"(,"data_offsets":)", offsets, "}}");
  };
  EXPECT_SAME(LoadPlain(header("U8", "[2]", "[0,2]"), "\1\2"),
              Dict({{"a.b", Longs({1, 2}).to(at::kByte)}}));
  EXPECT_ERROR(LoadPlain(header("F2", "[2]", "[0,2]"), "ab"), kMalformed,
               R"(tensor "a.b": unknown dtype "F2")");
  EXPECT_ERROR(LoadPlain(header("F6_E2M3", "[4]", "[0,3]"), "abc"), kMalformed, "no 6-bit dtype");
  EXPECT_ERROR(LoadPlain(header("F4", "[2,1]", "[0,1]"), "a"), kMalformed, "even last dimension");
  EXPECT_EQ(LoadPlain(header("F4", "[4]", "[0,2]"), "ab")->Describe()[0].shape, Shape{2});
  EXPECT_ERROR(LoadPlain(header("U8", "[3]", "[0,2]"), "ab"), kMalformed, "needs 3 bytes");
  EXPECT_ERROR(LoadPlain(header("U8", "[-2]", "[0,2]"), "ab"), kMalformed, "-2 is not a size");
  EXPECT_ERROR(LoadPlain(header("U8", "[4294967296,4294967296]", "[0,0]"), ""), kInvalidValue,
               "overflows");
  EXPECT_ERROR(LoadPlain(header("U8", "[1]", "[1,2]"), "ab"), kMalformed, "gap");
  EXPECT_ERROR(LoadPlain(header("U8", "2", "[0,2]"), "ab"), kMalformed, "header is invalid");
  EXPECT_ERROR(
      LoadPlain(header("U8", std::string(100'000, '[') + std::string(100'000, ']'), "[0,2]"), "ab"),
      kMalformed, "JSON");
  EXPECT_ERROR(Load("name,value\na,1\n"), kMalformed, "not a safetensors file");
}

TEST_P(Safetensors, AFailedSaveKeepsTheOldFile) {
  const TensorDict old = Dict({{"x", Scalar(1)}});
  ASSERT_OK(SaveSafetensors(old, path()));
  EXPECT_ERROR(SaveSafetensors(Dict({{"s", NonTensor::Shared("\xff")}}), path()), kInvalidValue,
               "UTF-8");
  EXPECT_SAME(LoadSafetensors(path()), old);
  std::filesystem::permissions(path(), std::filesystem::perms::owner_all);
  ASSERT_OK(SaveSafetensors(old, path()));
  EXPECT_EQ(std::filesystem::status(path()).permissions(), std::filesystem::perms::owner_all);
  EXPECT_ERROR(SaveSafetensors(old, path().parent_path()), kInvalidValue, "not a regular file");
  EXPECT_TRUE(absl::IsNotFound(LoadSafetensors(path().parent_path() / "absent").status()));
}

}  // namespace
}  // namespace tdserve
