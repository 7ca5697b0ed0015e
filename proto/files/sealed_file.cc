// The format is described in docs/files.md.

#include "proto/files/sealed_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <numeric>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <google/protobuf/json/json.h>
#include <nlohmann/json.hpp>

#include "core/base/errors.h"
#include "core/base/file.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/device/downloader.h"
#include "core/device/uploader.h"
#include "core/memory/memory.h"
#include "proto/codec/entries.h"
#include "proto/files/checksum.h"
#include "proto/files/json.h"

namespace tdserve {
namespace {

static_assert(std::endian::native == std::endian::little);

using Json = nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr int64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kMetadata = "__metadata__";
constexpr const char* kManifest = "tdserve";
constexpr const char* kManifestChecksum = "tdserve_checksum";

using DtypeRow = std::pair<c10::ScalarType, std::string_view>;
constexpr auto kFileDtypes = std::to_array<DtypeRow>({
    {at::kBool, "BOOL"},
    {at::kByte, "U8"},
    {at::kChar, "I8"},
    {at::kShort, "I16"},
    {at::kUInt16, "U16"},
    {at::kInt, "I32"},
    {at::kUInt32, "U32"},
    {at::kLong, "I64"},
    {at::kUInt64, "U64"},
    {at::kHalf, "F16"},
    {at::kBFloat16, "BF16"},
    {at::kFloat, "F32"},
    {at::kDouble, "F64"},
    {at::kComplexFloat, "C64"},
    {at::kFloat8_e4m3fn, "F8_E4M3"},
    {at::kFloat8_e5m2, "F8_E5M2"},
    {at::kFloat8_e4m3fnuz, "F8_E4M3FNUZ"},
    {at::kFloat8_e5m2fnuz, "F8_E5M2FNUZ"},
    {at::kFloat8_e8m0fnu, "F8_E8M0"},
    // The format counts its 4-bit numbers, and torch their pairs along the last dimension.
    {at::kFloat4_e2m1fn_x2, "F4"},
});

// A tensor as the header lists it.
struct Stored {
  c10::ScalarType dtype = at::kByte;
  Shape shape;
  int64_t offset = 0;  // From the end of the header.
  int64_t bytes = 0;
};

class Saver {
 public:
  Saver(Disassembled parts, const FileMetadata& metadata)
      : parts_(std::move(parts)), metadata_(metadata) {
    for (const Disassembled::Buffer& buffer : parts_.buffers) {
      names_.push_back(UniqueName(buffer));
      stored_.push_back(StoredForm(buffer));
      checksums_.push_back(Checksum().Digest());
    }
    // The format allows no padding, so only going from wide to narrow keeps each dtype aligned.
    file_order_.resize(stored_.size());
    std::iota(file_order_.begin(), file_order_.end(), 0);
    std::ranges::stable_sort(file_order_, std::greater(),
                             [&](size_t i) { return c10::elementSize(stored_[i].dtype); });
    int64_t offset = 0;
    for (const size_t i : file_order_)
      stored_[i].offset = std::exchange(offset, offset + stored_[i].bytes);
  }

  absl::Status Write(const File& file) {
    // Checksums have a fixed width, so the header's size is known before they are.
    TD_ASSIGN_OR_RETURN(const std::string draft, Header());
    // One stream for all tensors, so that waits for a device follow the bytes and not the leaves.
    Downloader bytes;
    for (const size_t i : file_order_)
      TD_RETURN_IF_ERROR(bytes.Append(parts_.buffers[i].tensors, stored_[i].offset));
    absl::Cord unwritten;
    int64_t offset = std::ssize(draft);
    for (const size_t i : file_order_) {
      Checksum checksum;
      for (auto left = static_cast<size_t>(stored_[i].bytes); left > 0;) {
        if (unwritten.empty()) unwritten = bytes.Next();
        const std::string_view piece = unwritten.chunk_begin()->substr(0, left);
        checksum.Add(piece);
        TD_RETURN_IF_ERROR(file.WriteAt(offset, piece));
        offset += std::ssize(piece);
        left -= piece.size();
        unwritten.RemovePrefix(piece.size());
      }
      checksums_[i] = checksum.Digest();
    }
    TD_ASSIGN_OR_RETURN(const std::string header, Header());
    return file.WriteAt(0, header);
  }

  const std::string& seal() const { return seal_; }

 private:
  std::string UniqueName(const BufferInfo& buffer) {
    const std::string base = absl::StrCat(KeyOfEntry(parts_.entries, buffer.entry).Join("."),
                                          buffer.is_row_offsets ? "#offsets" : "");
    std::string name = base;
    while (!taken_.insert(name).second) name = absl::StrCat(base, "#", ++suffixes_[base]);
    return name;
  }

  static Stored StoredForm(const Disassembled::Buffer& buffer) {
    const at::Tensor& first = buffer.tensors.front();
    Stored stored{
        .dtype = first.scalar_type(), .shape = first.sizes().vec(), .bytes = buffer.bytes};
    if (buffer.tensors.size() > 1) stored.shape = {buffer.bytes / first.element_size()};
    if (stored.dtype == at::kComplexDouble || stored.dtype == at::kComplexHalf) {
      stored.dtype = c10::toRealValueType(stored.dtype);
      stored.shape.push_back(2);
    } else if (stored.dtype == at::kFloat4_e2m1fn_x2) {
      if (stored.shape.empty()) stored.shape = {1};
      stored.shape.back() *= 2;
    }
    return stored;
  }

  // With its length in front.
  absl::StatusOr<std::string> Header() {
    Json entries = Json::array();
    for (const v1::Entry& entry : parts_.entries) {
      std::string text;
      TD_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(
          entry, &text, {.preserve_proto_field_names = true}));
      entries.push_back(Json::parse(text));
    }
    const std::string manifest = Json({{"version", kFormatVersion},
                                       {"entries", std::move(entries)},
                                       {"buffers", names_},
                                       {"checksums", checksums_}})
                                     .dump();
    seal_ = Checksum().Add(manifest).Digest();
    Json header;
    header[kMetadata] = {{"format", "pt"}, {kManifest, manifest}, {kManifestChecksum, seal_}};
    for (const auto& [key, text] : metadata_) header[kMetadata][key] = text;
    for (size_t i = 0; i < stored_.size(); ++i) {
      const Stored& stored = stored_[i];
      header[names_[i]] = {
          {"dtype", std::ranges::find(kFileDtypes, stored.dtype, &DtypeRow::first)->second},
          {"shape", stored.shape},
          {"data_offsets", {stored.offset, stored.offset + stored.bytes}}};
    }
    std::string text = header.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    if (std::ssize(text) > kMaxHeaderBytes) {
      return Error(Reason::kLimitExceeded, "there are too many entries for a safetensors header");
    }
    const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
    return std::string(length.data(), length.size()) + text;
  }

  Disassembled parts_;
  const FileMetadata& metadata_;
  std::vector<std::string> names_;
  std::vector<Stored> stored_;
  std::vector<size_t> file_order_;
  std::vector<std::string> checksums_;
  std::string seal_;
  absl::flat_hash_set<std::string> taken_ = {kMetadata};
  absl::flat_hash_map<std::string, int64_t> suffixes_;
};

absl::StatusOr<Shape> ParseSizes(const Json& json) {
  Shape sizes;
  for (const Json& size : json.get_ref<const Json::array_t&>()) {
    if (!size.is_number_unsigned() || !std::in_range<int64_t>(size.get<uint64_t>())) {
      return Malformed(Abbreviate(size.dump(), 40), " is not a size");
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<Stored> ParseStored(const Json& json) {
  const auto dtype = json.at("dtype").get<std::string>();
  const auto* row = std::ranges::find(kFileDtypes, dtype, &DtypeRow::second);
  if (dtype.starts_with("F6_")) return Malformed("torch has no 6-bit dtype for ", Quote(dtype));
  if (row == kFileDtypes.end()) return Malformed("unknown dtype ", Quote(dtype));
  TD_ASSIGN_OR_RETURN(Shape shape, ParseSizes(json.at("shape")));
  if (row->first == at::kFloat4_e2m1fn_x2) {
    if (shape.empty() || shape.back() % 2 != 0)
      return Malformed("torch needs an even last dimension for F4, got ", FormatShape(shape));
    shape.back() /= 2;
  }
  TD_ASSIGN_OR_RETURN(const Shape span, ParseSizes(json.at("data_offsets")));
  TD_ASSIGN_OR_RETURN(const int64_t elements, CountElements(shape));
  const int64_t bytes = elements * static_cast<int64_t>(c10::elementSize(row->first));
  if (span.size() != 2 || span[1] - span[0] != bytes) {
    return Malformed("shape ", FormatShape(shape), " of ", dtype, " needs ", bytes,
                     " bytes, but its data_offsets are ", FormatShape(span));
  }
  return Stored{row->first, std::move(shape), span[0], bytes};
}

// JSON of the wrong form makes the methods throw.
class Loader {
 public:
  Loader(File file, c10::Device device) : file_(std::move(file)), device_(device) {}

  absl::StatusOr<TensorDict> Load(std::optional<std::string_view> seal) {
    TD_ASSIGN_OR_RETURN(const Json header, ReadHeader());
    for (const auto& [name, json] : header.items()) {
      if (name == kMetadata) continue;
      TD_ASSIGN_OR_RETURN(stored_[name], WithContext(ParseStored(json), "tensor " + Quote(name)));
    }
    TD_RETURN_IF_ERROR(CheckLayout());
    const Json metadata = header.value(kMetadata, Json());
    if (seal && !metadata.contains(kManifestChecksum)) return Malformed("it has no manifest");
    if (!metadata.contains(kManifest) && !metadata.contains(kManifestChecksum)) return LoadFlat();
    const auto text = metadata.at(kManifest).get<std::string>();
    TD_ASSIGN_OR_RETURN(const Json manifest, ParseObject(text, "the manifest"));
    if (manifest.at("version") != kFormatVersion) {
      return Malformed("it has format version ", Abbreviate(manifest.at("version").dump(), 40),
                       ", and this release reads version ", kFormatVersion);
    }
    if (metadata.at(kManifestChecksum) != Checksum().Add(text).Digest()) {
      return Malformed("the manifest is damaged: its checksum differs");
    }
    if (seal && metadata.at(kManifestChecksum) != *seal)
      return Malformed("it is not the file that was saved under this name");
    return LoadWithManifest(manifest);
  }

  absl::StatusOr<FileMetadata> LoadMetadata() {
    TD_ASSIGN_OR_RETURN(const Json header, ReadHeader());
    const Json given = header.value(kMetadata, Json());
    FileMetadata metadata;
    for (const auto& [key, value] : given.items()) {
      if (key == kManifest || key == kManifestChecksum || (key == "format" && value == "pt"))
        continue;
      // The format demands text, but some writers put numbers there.
      metadata[key] = value.is_string() ? value.get<std::string>() : value.dump();
    }
    return metadata;
  }

 private:
  absl::StatusOr<Json> ReadHeader() {
    std::array<char, 8> prefix{};
    TD_RETURN_IF_ERROR(file_.ReadAt(0, absl::MakeSpan(prefix)));
    const auto length = std::bit_cast<uint64_t>(prefix);
    if (length > kMaxHeaderBytes) {
      return Malformed("not a safetensors file: it does not start with a header's length");
    }
    data_start_ = 8 + static_cast<int64_t>(length);
    if (data_start_ > file_.size()) return Malformed("the file is cut off in its header");
    std::string text(length, '\0');
    TD_RETURN_IF_ERROR(file_.ReadAt(8, absl::MakeSpan(text)));
    return ParseObject(text, "not a safetensors file: its header");
  }

  absl::Status CheckLayout() const {
    std::vector<std::pair<int64_t, int64_t>> spans;
    spans.reserve(stored_.size());
    for (const auto& [name, stored] : stored_) spans.emplace_back(stored.offset, stored.bytes);
    std::ranges::sort(spans);
    int64_t end = 0;
    for (const auto& [offset, bytes] : spans) {
      if (offset != end) return Malformed("its tensors overlap or leave a gap at offset ", end);
      end += bytes;
    }
    const int64_t size = file_.size() - data_start_;
    if (end == size) return absl::OkStatus();
    return Malformed(end > size ? "the file is cut off" : "the file is too long",
                     ": its tensors need ", end, " bytes, and it has ", size);
  }

  absl::StatusOr<at::Tensor> Read(const Stored& stored, c10::Device device, Checksum& checksum) {
    TD_ASSIGN_OR_RETURN(at::Tensor bytes, Allocate({stored.bytes}, at::kByte, device));
    Uploader uploader;
    for (int64_t done = 0; done < stored.bytes; done += kChunkBytes) {
      scratch_.resize(std::min(kChunkBytes, stored.bytes - done));
      TD_RETURN_IF_ERROR(
          file_.ReadAt(data_start_ + stored.offset + done, absl::MakeSpan(scratch_)));
      checksum.Add(scratch_);
      uploader.Write(bytes.storage(), done, scratch_);
    }
    uploader.Finish();
    return bytes;
  }

  absl::StatusOr<TensorDict> LoadFlat() {
    TD_ASSIGN_OR_RETURN(TensorDict td, TensorDict::Create({}, {.device = device_}));
    for (const auto& [name, stored] : stored_) {
      Checksum unused;
      TD_ASSIGN_OR_RETURN(const at::Tensor bytes, Read(stored, device_, unused));
      TD_RETURN_IF_ERROR(td.Set(name, ViewOf(bytes.storage(), stored.dtype, 0, stored.shape)));
    }
    return td;
  }

  absl::StatusOr<TensorDict> LoadWithManifest(const Json& manifest) {
    std::vector<v1::Entry> entries;
    for (const Json& json : manifest.at("entries")) {
      if (!google::protobuf::json::JsonStringToMessage(json.dump(), &entries.emplace_back()).ok()) {
        return Malformed("entry ", entries.size() - 1, " of the manifest is invalid");
      }
    }
    TD_ASSIGN_OR_RETURN(const Assembler assembler, Assembler::Create(std::move(entries)));
    if (assembler.buffers().size() != stored_.size()) {
      return Malformed("its manifest describes ", assembler.buffers().size(),
                       " tensors, and it has ", stored_.size());
    }
    std::vector<at::Tensor> data;
    for (const BufferInfo& buffer : assembler.buffers()) {
      const auto name = manifest.at("buffers").at(data.size()).get<std::string>();
      const auto stored = stored_.extract(name);
      if (stored.empty() || stored.mapped().bytes != buffer.bytes) {
        return Malformed("tensor ", Quote(name), " is missing or disagrees with the manifest");
      }
      Checksum checksum;
      TD_ASSIGN_OR_RETURN(
          at::Tensor bytes,
          Read(stored.mapped(), buffer.is_tensor_data ? device_ : at::kCPU, checksum));
      if (manifest.at("checksums").at(data.size()) != checksum.Digest()) {
        return Malformed("tensor ", Quote(name), " is damaged: its checksum differs");
      }
      data.push_back(std::move(bytes));
    }
    TD_ASSIGN_OR_RETURN(const Value value, assembler.Assemble(data, device_));
    if (const auto* td = value.get_if<TensorDict>()) return *td;
    return Malformed("it holds a ", KindName(value.kind()), ", not a tensordict");
  }

  File file_;
  c10::Device device_;
  int64_t data_start_ = 0;
  std::map<std::string, Stored> stored_;
  std::string scratch_;
};

template <typename Load>
auto WithLoader(const std::filesystem::path& path, c10::Device device, const Load& load) {
  const auto run = [&]() -> std::invoke_result_t<Load, Loader> {
    TD_ASSIGN_OR_RETURN(File file, File::OpenForReading(path));
    try {
      return load(Loader(std::move(file), device));
    } catch (const Json::exception& error) {
      return Malformed("its header is invalid: ", Escape(error.what()));
    }
  };
  return WithContext(CatchErrors(run), Escape(path.string()));
}

}  // namespace

absl::StatusOr<std::string> SaveSealed(const TensorDict& td, const std::filesystem::path& path,
                                       const SealOptions& options) {
  const auto save = [&]() -> absl::StatusOr<std::string> {
    for (const auto& [key, text] : options.metadata) {
      if (key == kManifest || key == kManifestChecksum || !IsUtf8(key) || !IsUtf8(text))
        return Error(Reason::kInvalidValue, "metadata ", Quote(key), " is reserved or not UTF-8");
    }
    TD_ASSIGN_OR_RETURN(Disassembled parts, options.ties ? DisassembleTied(td) : Disassemble(td));
    Saver saver(std::move(parts), options.metadata);
    TD_RETURN_IF_ERROR(
        File::Replace(path, [&](const File& file) { return saver.Write(file); }, options.durable));
    return saver.seal();
  };
  return WithContext(CatchErrors(save), Escape(path.string()));
}

absl::StatusOr<TensorDict> LoadSealed(const std::filesystem::path& path, c10::Device device,
                                      std::optional<std::string_view> seal) {
  return WithLoader(path, device, [&](Loader loader) { return loader.Load(seal); });
}

absl::StatusOr<FileMetadata> LoadMetadataOfFile(const std::filesystem::path& path) {
  return WithLoader(path, c10::kCPU, [](Loader loader) { return loader.LoadMetadata(); });
}

}  // namespace tdserve
