// The log's files, cut and damaged at every byte.

#include "server/durability/write_log.h"

#include <filesystem>
#include <fstream>

#include <ATen/ops/full.h>

#include "core/base/names.h"
#include "server/durability/log_reader.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

using ::testing::HasSubstr;

// Two files of three writes each. The checkpoint between them has failed, so both count.
class WriteLogTest : public ::testing::Test {
 protected:
  struct Written {
    LogPlace begin;
    int64_t end = 0;
  };

  void SetUp() override {
    std::filesystem::create_directory(folder_);
    Log messages(nullptr);
    WriteLog log({.folder = folder_, .max_bytes = 1 << 20, .on_needs_checkpoint = [] {}}, messages);
    for (const absl::Status& checkpoint : {absl::OkStatus(), absl::UnknownError("failed")}) {
      const uint64_t file = log.Cut().value();
      log.EndCheckpoint(checkpoint);
      for (int i = 0; i < 3; ++i) {
        v1::LoggedWrite write;
        write.set_version(writes_.size());
        const auto value = ValueWriter::Create(at::full({4}, std::ssize(writes_))).value();
        const LogPlace begin{file, SizeOf(file)};
        ASSERT_TRUE(log.Append(write, value.get()).ok());
        writes_.push_back({begin, SizeOf(file)});
      }
    }
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path PathOf(uint64_t file) const { return folder_ / LogFileName(file); }
  int64_t SizeOf(uint64_t file) const {
    return static_cast<int64_t>(std::filesystem::file_size(PathOf(file)));
  }
  void Rewrite(uint64_t file, std::string_view bytes) const {
    std::ofstream(PathOf(file)) << bytes;
  }

  // How many writes there are. It checks that they are the first ones, and whole.
  absl::StatusOr<int64_t> Read(std::optional<LogPlace> stop_at = {}) const {
    int64_t count = 0;
    const auto apply = [&](const v1::LoggedWrite& write, const Value& value) {
      EXPECT_EQ(write.version(), count);
      EXPECT_TRUE(value.get<at::Tensor>().equal(at::full({4}, count++)));
      return absl::OkStatus();
    };
    TD_RETURN_IF_ERROR(ReadLog({folder_, 1, c10::kCPU, stop_at, apply}).status());
    return count;
  }

  int64_t CountBefore(LogPlace place) const {
    return std::ranges::count_if(writes_, [&](const Written& write) {
      return std::pair(write.begin.file, write.end) <= std::pair(place.file, place.offset);
    });
  }

  // Follows the advice at the end of an error's message.
  void ExpectStopsAndCanBeDropped(LogPlace fault) const {
    const absl::Status refusal = Read().status();
    const std::string_view message = refusal.message();
    const LogPlace place =
        LogPlace::Parse(message.substr(message.rfind(' ') + 1)).value_or(LogPlace());
    ASSERT_THAT(message,
                HasSubstr(absl::StrCat(PathOf(fault.file).string(), ": at byte ", place.offset)))
        << fault.ToString();
    EXPECT_LE(place.offset, fault.offset);
    EXPECT_EQ(Read(place).value(), CountBefore(fault)) << fault.ToString();
  }

  const std::filesystem::path folder_ = std::filesystem::temp_directory_path() / RandomId();
  std::vector<Written> writes_;
};

TEST_F(WriteLogTest, CutAtAnyByteItOpensToAPrefix) {
  for (const uint64_t file : {2, 1}) {
    const std::string whole = File::Read(PathOf(file)).value();
    for (int64_t size = std::ssize(whole); size >= 0; --size) {
      // A file system may also have written the new size, and not the bytes.
      for (const int64_t zeros : {100, 0}) {
        const std::string cut = whole.substr(0, size) + std::string(zeros, '\0');
        Rewrite(file, cut);
        const int64_t intact = std::ranges::mismatch(cut, whole).in1 - cut.begin();
        ASSERT_EQ(Read().value(), CountBefore({file, intact})) << size;
      }
    }
  }
}

TEST_F(WriteLogTest, AFlippedByteBeforeTheLastWriteStopsTheStart) {
  for (const uint64_t file : {1, 2}) {
    const std::string whole = File::Read(PathOf(file)).value();
    for (int64_t offset = 0; offset < std::ssize(whole); ++offset) {
      std::string damaged = whole;
      damaged[offset] = static_cast<char>(damaged[offset] ^ (1 << (offset % 8)));
      Rewrite(file, damaged);
      if (file == 2 && offset >= writes_.back().begin.offset) {
        ASSERT_EQ(Read().value(), 5);  // Nothing tells that from a torn tail.
      } else {
        ExpectStopsAndCanBeDropped({file, offset});
      }
    }
    Rewrite(file, whole);
  }
}

TEST_F(WriteLogTest, OnlyTheLastFileMayBeCut) {
  const std::string whole = File::Read(PathOf(1)).value();
  for (int64_t size = 0; size < std::ssize(whole); ++size) {
    Rewrite(1, whole.substr(0, size));
    ExpectStopsAndCanBeDropped({1, size});
  }
}

TEST_F(WriteLogTest, FramesOfAnotherFileAreNotTakenForItsOwn) {
  std::filesystem::copy_file(PathOf(2), PathOf(3));
  EXPECT_EQ(Read().value(), 6);
}

}  // namespace
}  // namespace tdserve
