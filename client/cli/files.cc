#include "client/cli/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include <absl/strings/str_replace.h>

#include "core/base/errors.h"
#include "core/base/text.h"

namespace tdserve::cli {
namespace {

// A file is read and written out of order, which a pipe does not allow. So a stream passes through
// a file in a private folder.
class Spool {
 public:
  Spool() : folder_(std::filesystem::temp_directory_path() / "tdctl-XXXXXX") {
    if (mkdtemp(folder_.data()) == nullptr)
      throw absl::BadStatusOrAccess(absl::ErrnoToStatus(errno, "cannot create " + Escape(folder_)));
  }
  ~Spool() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;

  std::string path() const { return folder_ + "/data"; }

 private:
  std::string folder_;
};

// Unlike << of a buffer, it tells an empty source and a failed write apart.
bool Copy(std::istream& from, std::ostream& to) {
  std::string buffer(size_t{1} << 20, '\0');
  while (from && to) {
    from.read(buffer.data(), std::ssize(buffer));
    to.write(buffer.data(), from.gcount());
  }
  return !from.bad() && to.flush();
}

absl::StatusOr<Loaded> LoadPath(const std::string& path) {
  if (std::filesystem::is_directory(path)) {
    return Error(
        Reason::kInvalidValue, Escape(path),
        ": not a regular file; of a model's folder, give the .safetensors or .index.json file");
  }
  Loaded loaded;
  TD_ASSIGN_OR_RETURN(loaded.metadata, LoadSafetensorsMetadata(path));
  TD_ASSIGN_OR_RETURN(loaded.td, LoadSafetensors(path));
  return loaded;
}

}  // namespace

absl::StatusOr<Loaded> Load(const std::string& file) {
  if (!IsStandardStream(file)) return LoadPath(file);
  if (isatty(STDIN_FILENO) != 0)
    return Error(Reason::kInvalidValue, "standard input is a terminal; pipe a file into it");
  const Spool spool;
  if (std::ofstream copy(spool.path(), std::ios::binary); !Copy(std::cin, copy))
    return absl::ErrnoToStatus(errno, "cannot copy standard input to " + Escape(spool.path()));
  absl::StatusOr<Loaded> loaded = LoadPath(spool.path());
  if (loaded.ok()) return loaded;
  return absl::Status(
      loaded.status().code(),
      absl::StrReplaceAll(loaded.status().message(), {{Escape(spool.path()), "standard input"}}));
}

absl::Status Save(const TensorDict& td, const FileMetadata& metadata, const std::string& file) {
  if (file.ends_with(".index.json"))
    return Error(Reason::kInvalidValue,
                 "tdctl writes one safetensors file, and no index of shards");
  if (!IsStandardStream(file)) return SaveSafetensors(td, file, metadata);
  if (isatty(STDOUT_FILENO) != 0)
    return Error(Reason::kInvalidValue, "standard output is a terminal; redirect it, or use head");
  std::ifstream saved;
  {
    // The folder goes before anything is written, because a closed pipe ends the process.
    const Spool spool;
    TD_RETURN_IF_ERROR(SaveSafetensors(td, spool.path(), metadata));
    saved.open(spool.path(), std::ios::binary);
  }
  if (saved && Copy(saved, std::cout)) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write to standard output");
}

}  // namespace tdserve::cli
