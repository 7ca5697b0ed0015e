#include "core/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include <absl/cleanup/cleanup.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#include "core/base/errors.h"
#include "core/base/names.h"

namespace tdserve {
namespace {

// FUSE ignores it, and Linux before 5.8 reports no error from it.
bool CanTrustSyncfs(int descriptor) {
  struct statfs system{};
  utsname kernel{};
  if (fstatfs(descriptor, &system) != 0 || uname(&kernel) != 0) return false;
  return strverscmp(&kernel.release[0], "5.8") >= 0 &&
         (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
          system.f_type == BTRFS_SUPER_MAGIC);
}

}  // namespace

absl::StatusOr<File> File::Open(const std::filesystem::path& path, int flags) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot open");
  return File(descriptor);
}

absl::StatusOr<File> File::OpenForReading(const std::filesystem::path& path) {
  TD_ASSIGN_OR_RETURN(File file, Open(path, O_RDONLY | O_NONBLOCK));
  struct stat info{};
  if (fstat(file.descriptor_, &info) != 0) return absl::ErrnoToStatus(errno, "cannot read");
  if (!S_ISREG(info.st_mode)) return Error(Reason::kInvalidValue, "not a regular file");
  file.size_ = info.st_size;
  return file;
}

absl::StatusOr<File> File::Create(const std::filesystem::path& path) {
  TD_ASSIGN_OR_RETURN(File file, Open(path, O_WRONLY | O_CREAT | O_EXCL));
  absl::Cleanup remove = [&] { unlink(path.c_str()); };
  TD_RETURN_IF_ERROR(file.Sync());
  TD_RETURN_IF_ERROR(SyncAll(path.parent_path(), {}));
  std::move(remove).Cancel();
  return file;
}

std::vector<std::string> File::NamesIn(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; next != end;
       next.increment(error))
    names.push_back(next->path().filename());
  return names;
}

absl::StatusOr<std::string> File::Read(const std::filesystem::path& path, int64_t max_bytes) {
  TD_ASSIGN_OR_RETURN(const File file, OpenForReading(path));
  if (file.size() > max_bytes) return Malformed("it has more than ", max_bytes, " bytes");
  std::string text(file.size(), '\0');
  TD_RETURN_IF_ERROR(file.ReadAt(0, absl::MakeSpan(text)));
  return text;
}

absl::StatusOr<File> File::LockFolder(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::create_directories(path, error)) {
    TD_ASSIGN_OR_RETURN(const File parent, Open(path / "..", O_RDONLY | O_DIRECTORY));
    TD_RETURN_IF_ERROR(parent.Sync());
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot create");
  // A file, because NFS locks only what is open for writing.
  TD_ASSIGN_OR_RETURN(File file, Open(path / "lock", O_RDWR | O_CREAT));
  if (flock(file.descriptor_, LOCK_EX | LOCK_NB) == 0) return file;
  return errno == EWOULDBLOCK ? absl::AlreadyExistsError("another server is using it")
                              : absl::ErrnoToStatus(errno, "cannot lock");
}

bool File::IsLeftover(std::string_view name) {
  return name.starts_with(".tdserve-") && name.ends_with(".tmp");
}

absl::Status File::Replace(const std::filesystem::path& path,
                           absl::FunctionRef<absl::Status(File&)> write, Durable durable) {
  // Renaming would replace a device or a link itself, which nobody means.
  std::error_code error;
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot open");
  if (std::filesystem::exists(target, error) && !std::filesystem::is_regular_file(target, error)) {
    return Error(Reason::kInvalidValue, "not a regular file");
  }
  const std::filesystem::path temporary =
      target.parent_path() / absl::StrCat(".tdserve-", RandomId(), ".tmp");
  TD_ASSIGN_OR_RETURN(File file, Open(temporary, O_WRONLY | O_CREAT | O_EXCL));
  absl::Cleanup remove = [&] { unlink(temporary.c_str()); };
  if (struct stat old{};
      stat(target.c_str(), &old) == 0 && fchmod(file.descriptor_, old.st_mode & ACCESSPERMS) != 0) {
    return absl::ErrnoToStatus(errno, "cannot keep its permissions");
  }
  TD_RETURN_IF_ERROR(write(file));
  if (durable == Durable::kNow) TD_RETURN_IF_ERROR(file.Sync());
  // A network's or a FUSE file system may report a failed write only here.
  if (close(std::exchange(file.descriptor_, -1)) != 0)
    return absl::ErrnoToStatus(errno, "cannot write");
  if (rename(temporary.c_str(), target.c_str()) != 0)
    return absl::ErrnoToStatus(errno, "cannot rename");
  std::move(remove).Cancel();
  if (durable != Durable::kNow) return absl::OkStatus();
  TD_ASSIGN_OR_RETURN(const File folder, Open(target.parent_path(), O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

absl::Status File::SyncAll(const std::filesystem::path& folder,
                           absl::Span<const std::string> names) {
  constexpr size_t kFewFiles = 16;
  TD_ASSIGN_OR_RETURN(const File listing, Open(folder, O_RDONLY | O_DIRECTORY));
  // Each fsync of new data waits for a commit of the journal, and this makes one commit do for all.
  // It also writes out other programs' data, so it is not worth it for a few.
  if (names.size() > kFewFiles) {
    if (syncfs(listing.descriptor_) != 0) return absl::ErrnoToStatus(errno, "cannot write");
    // Even with nothing left to write, each fsync would flush the disk's cache.
    if (CanTrustSyncfs(listing.descriptor_)) return listing.Sync();
  }
  for (const std::string& name : names) {
    TD_ASSIGN_OR_RETURN(const File file, WithContext(Open(folder / name, O_RDONLY), name));
    TD_RETURN_IF_ERROR(WithContext(file.Sync(), name));
  }
  return listing.Sync();
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write");
}

absl::Status File::SyncData() const {
  struct stat info{};
  if (fdatasync(descriptor_) != 0 || fstat(descriptor_, &info) != 0)
    return absl::ErrnoToStatus(errno, "cannot sync");
  return info.st_nlink > 0 ? absl::OkStatus() : absl::NotFoundError("it has been removed");
}

absl::Status File::Truncate(int64_t size) const {
  return ftruncate(descriptor_, size) == 0 ? absl::OkStatus()
                                           : absl::ErrnoToStatus(errno, "cannot truncate");
}

void File::ExpectReadsInOrder() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL); }

void File::Uncache(int64_t offset, int64_t size) const {
  posix_fadvise(descriptor_, offset, size, POSIX_FADV_DONTNEED);
}

absl::Status File::ReadAt(int64_t offset, absl::Span<char> buffer) const {
  while (!buffer.empty()) {
    const ssize_t count = pread(descriptor_, buffer.data(), buffer.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot read");
    if (count == 0) return Error(Reason::kMalformed, "the file is cut off at byte ", offset);
    buffer.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot write");
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

}  // namespace tdserve
