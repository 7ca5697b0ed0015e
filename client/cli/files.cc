#include "client/cli/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include <absl/strings/str_replace.h>

#include "core/base/errors.h"
#include "core/base/text.h"
#include "core/model/node.h"

namespace tdserve::cli {
namespace {

// No tensor of a safetensors file can have this name.
constexpr const char* kMetadataKey = "__metadata__";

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
  Loaded loaded;
  TD_ASSIGN_OR_RETURN(loaded.metadata, LoadSafetensorsMetadata(path));
  TD_ASSIGN_OR_RETURN(loaded.td, LoadSafetensors(path));
  return loaded;
}

// Removes the entry that KeepMetadata made. Any other content under that key stays an entry.
FileMetadata TakeMetadata(TensorDict& td) {
  const Value* entry = EntriesOf(td).Find(kMetadataKey);
  const auto* items = entry != nullptr && entry->kind() == Kind::kNonTensorData
                          ? entry->get<NonTensor>()[0].get_if<NonTensorValue::Map>()
                          : nullptr;
  if (items == nullptr) return {};
  FileMetadata metadata;
  for (const auto& [key, value] : *items) {
    const auto* text = value.get_if<std::string>();
    if (text == nullptr) return {};
    metadata[key] = *text;
  }
  if (!metadata.empty()) EraseEntry(td, {kMetadataKey});
  return metadata;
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

absl::Status KeepMetadata(Loaded& loaded) {
  if (loaded.metadata.empty()) return absl::OkStatus();
  return loaded.td.Set(kMetadataKey, NonTensor::Shared(NonTensorValue::Map(loaded.metadata.begin(),
                                                                           loaded.metadata.end())));
}

absl::Status Save(TensorDict td, const std::string& file) {
  const FileMetadata metadata = TakeMetadata(td);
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
