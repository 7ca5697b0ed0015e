// A disk that keeps only what has been synced, for LD_PRELOAD. TDSERVE_TEST_DISK names a folder:
//
//   data/        the folder that it watches, which starts empty
//   cuts/N/      what a power cut could leave of that after the Nth sync, in three ways
//   syncs-wait   while this exists, no sync ends
//   syncs-fail   while this exists, syncing a file fails. As on Linux, the bytes that were waiting
//                then never reach the disk, although they can be read and later syncs succeed.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>

namespace {

namespace fs = std::filesystem;

std::string BytesOf(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

class Disk {
 public:
  int Sync(int descriptor) {
    const std::scoped_lock lock(mutex_);
    while (fs::exists(root_ / "syncs-wait")) usleep(1000);
    const fs::path path = "/proc/self/fd/" + std::to_string(descriptor);
    if (!fs::is_directory(path)) {
      Inode& inode = *Find(path);
      std::string bytes = BytesOf(path);
      if (fs::exists(root_ / "syncs-fail")) {
        inode.lost[inode.synced.size()] = bytes.size();
        errno = EIO;
        return -1;
      }
      inode.Keep(std::move(bytes));
    } else if (fs::equivalent(path, root_ / "data")) {
      synced_names_ = PresentNames();
    }
    SaveCuts();
    return 0;
  }

  int SyncEverything() {
    const std::scoped_lock lock(mutex_);
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "data")) {
      if (Inode* inode = Find(entry.path())) inode->Keep(BytesOf(entry.path()));
    }
    synced_names_ = PresentNames();
    SaveCuts();
    return 0;
  }

 private:
  struct Inode {
    void Keep(std::string bytes) {
      for (const auto& [begin, end] : lost) {
        for (size_t i = begin; i < std::min(end, bytes.size()); ++i) bytes[i] = '\0';
      }
      synced = std::move(bytes);
    }

    std::string synced;
    std::map<size_t, size_t> lost;  // From where to where.
  };
  using Names = std::map<fs::path, const Inode*>;

  // Null if it has just been removed. Each stays open, so that no later file gets its number.
  Inode* Find(const fs::path& path) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat info{};
    if (fstat(descriptor, &info) != 0) return nullptr;
    const auto [inode, is_new] = inodes_.try_emplace(info.st_ino);
    if (!is_new) close(descriptor);
    return &inode->second;
  }

  Names PresentNames() {
    Names names;
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "data")) {
      if (const Inode* inode = Find(entry.path())) names[entry.path().filename()] = inode;
    }
    return names;
  }

  // A file system may write any of a folder's changes before it is asked to.
  void SaveCuts() {
    const Names present = PresentNames();
    Names after_removals = synced_names_;
    std::erase_if(after_removals, [&](const auto& one) { return !present.contains(one.first); });
    Save("only-synced", synced_names_);
    Save("with-removals", after_removals);
    Save("with-all-names", present);
    fs::create_directories(root_ / "cuts");
    fs::rename(root_ / "next", root_ / "cuts" / std::to_string(++sync_count_));
  }

  void Save(const std::string& way, const Names& names) {
    fs::create_directories(root_ / "next" / way);
    for (const auto& [name, inode] : names)
      std::ofstream(root_ / "next" / way / name) << inode->synced;
  }

  const fs::path root_ = secure_getenv("TDSERVE_TEST_DISK");
  std::mutex mutex_;
  std::map<ino_t, Inode> inodes_;
  Names synced_names_;
  int sync_count_ = 0;
};

Disk& TheDisk() {
  static Disk* const disk = new Disk;
  return *disk;
}

}  // namespace

extern "C" int fsync(int fd) { return TheDisk().Sync(fd); }
extern "C" int fdatasync(int fildes) { return TheDisk().Sync(fildes); }
extern "C" int syncfs(int /*fd*/) noexcept { return TheDisk().SyncEverything(); }
