#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/types/span.h>

namespace tdserve {

// An open file. Errors carry the system's explanation, but not the path.
class File {
 public:
  // Only regular files.
  static absl::StatusOr<File> OpenForReading(const std::filesystem::path& path);

  // A new, empty file for writing, whose name is durable.
  static absl::StatusOr<File> Create(const std::filesystem::path& path);

  // The names in a folder, in any order. None if it cannot be read.
  static std::vector<std::string> NamesIn(const std::filesystem::path& folder);

  // All of a regular file of at most `max_bytes`.
  static absl::StatusOr<std::string> Read(const std::filesystem::path& path,
                                          int64_t max_bytes = 1 << 20);

  // Creates the folder if need be, and holds it against other openers until the File goes or the
  // process ends. ALREADY_EXISTS if one holds it.
  static absl::StatusOr<File> LockFolder(const std::filesystem::path& path);

  // Whether a file of this name is one that Replace had not finished.
  static bool IsLeftover(std::string_view name);

  // Whether a file is durable when Replace returns, or only after SyncAll. Until then a power cut
  // may leave anything at its path, so the second is for new paths that nothing refers to yet.
  enum class Durable : uint8_t { kNow, kAfterSyncAll };

  // Has `write` fill a new file beside `path`, and renames it to `path`. On failure, what was at
  // `path` stays.
  static absl::Status Replace(const std::filesystem::path& path,
                              absl::FunctionRef<absl::Status(File&)> write,
                              Durable durable = Durable::kNow);

  // Makes these files of `folder`, and its list of them, durable.
  static absl::Status SyncAll(const std::filesystem::path& folder,
                              absl::Span<const std::string> names);

  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), size_(other.size_) {}
  File& operator=(File&&) = delete;
  ~File();

  // When it was opened.
  int64_t size() const { return size_; }

  // Fills all of `buffer`.
  absl::Status ReadAt(int64_t offset, absl::Span<char> buffer) const;
  absl::Status WriteAt(int64_t offset, std::string_view bytes) const;
  absl::Status Truncate(int64_t size) const;

  // Makes its bytes durable. It also fails if the file has been removed. After a failure the system
  // may have dropped them, and a second call may succeed all the same.
  absl::Status SyncData() const;

  // Has the system read further ahead.
  void ExpectReadsInOrder() const;
  // Lets the system drop these bytes from its cache, since they will not be read again.
  void Uncache(int64_t offset, int64_t size) const;

 private:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  static absl::StatusOr<File> Open(const std::filesystem::path& path, int flags);
  absl::Status Sync() const;

  int descriptor_;
  int64_t size_ = 0;
};

}  // namespace tdserve
