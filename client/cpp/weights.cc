// Reads and deletes published weights. docs/weights.md describes the names and the JSON.

#include <algorithm>
#include <map>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/memory/memory.h"
#include "proto/files/json.h"
#include "tdserve/client.h"

namespace tdserve {
namespace {

using Json = nlohmann::json;

constexpr int kFormat = 1;

struct Published {
  WeightsVersion summary;
  std::string folder;
};

struct Manifest {
  uint64_t name_version = 0;
  std::vector<Published> versions;  // Oldest first.
};

// A version's layout, and a result for each of its parts.
struct Pinned {
  uint64_t version = 0;
  Json entries;
  std::vector<RemoteTensorDict> parts;
};

// The manifest and the layouts are each the bytes of one tensor.
absl::StatusOr<Json> ReadJson(const RemoteTensorDict& td, const std::string& key,
                              const CallOptions& call) {
  TD_ASSIGN_OR_RETURN(const at::Tensor bytes, td.GetTensor(key, {.call = call}));
  return ParseObject({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()}, key);
}

absl::StatusOr<Manifest> ReadManifest(const Client& client, std::string_view name,
                                      const CallOptions& call) {
  TD_ASSIGN_OR_RETURN(const TensorDictInfo named, client[name].Stat(call));
  if (!named.is_weights)
    return Error(Reason::kWrongType, Quote(name),
                 " is a tensordict or a queue, and not published weights");
  TD_ASSIGN_OR_RETURN(const RemoteTensorDict snapshot, client[name].Snapshot(call));
  TD_ASSIGN_OR_RETURN(const TensorDictInfo info, snapshot.Stat(call));
  TD_ASSIGN_OR_RETURN(const Json json, ReadJson(snapshot, "weights_manifest", call));
  if (json.at("format") != kFormat)
    return Malformed(Quote(name), " was published by a later release of tdserve");
  Manifest manifest{.name_version = info.version};
  for (const Json& item : json.at("versions")) {
    const Json& version = item.at("version");  // Null if this very manifest committed it.
    manifest.versions.push_back(
        {{.version = version.is_null() ? info.version : version.get<uint64_t>(),
          .published = absl::FromUnixMicros(item.at("published_unix_us").get<int64_t>()),
          .key_count = item.at("key_count").get<int64_t>(),
          .tensor_bytes = item.at("tensor_bytes").get<int64_t>()},
         item.at("folder").get<std::string>()});
  }
  return manifest;
}

absl::StatusOr<Published> AwaitVersion(const Client& client, std::string_view name,
                                       const LoadOptions& options, absl::Time give_up) {
  const CallOptions& call = options.download.call;
  if (options.version) {
    TD_ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(client, name, call));
    std::vector<uint64_t> kept;
    for (const Published& published : manifest.versions) {
      if (published.summary.version == *options.version) return published;
      kept.push_back(published.summary.version);
    }
    return Error(Reason::kNameNotFound, Quote(name), " has no version ", *options.version,
                 "; it keeps [", absl::StrJoin(kept, ", "), "]");
  }
  // Not every write of the manifest adds a version.
  for (uint64_t seen = options.newer_than;;) {
    const absl::Duration left = std::max(give_up - absl::Now(), absl::ZeroDuration());
    TD_RETURN_IF_ERROR(
        client.Wait(name, {.newer_than = seen, .timeout = left, .call = call}).status());
    const absl::StatusOr<Manifest> manifest = ReadManifest(client, name, call);
    if (ReasonOf(manifest.status()) == Reason::kNameNotFound) continue;  // A first publish failed.
    if (!manifest.ok()) return manifest.status();
    const std::vector<Published>& versions = manifest->versions;
    if (!versions.empty() && versions.back().summary.version > options.newer_than)
      return versions.back();
    seen = manifest->name_version;
  }
}

absl::StatusOr<Pinned> Pin(const Client& client, const Published& published,
                           const CallOptions& call) {
  TD_ASSIGN_OR_RETURN(Json layout, ReadJson(client[published.folder + "layout"], "layout", call));
  Pinned pinned{.version = published.summary.version, .entries = std::move(layout.at("entries"))};
  for (const Json& part : layout.at("parts")) {
    TD_ASSIGN_OR_RETURN(RemoteTensorDict snapshot, client[part.get<std::string>()].Snapshot(call));
    pinned.parts.push_back(std::move(snapshot));
  }
  return pinned;
}

// A publisher may drop a version before it is pinned. The manifest then leads to another.
absl::StatusOr<Pinned> AwaitAndPin(const Client& client, std::string_view name,
                                   const LoadOptions& options) {
  const absl::Time give_up = absl::Now() + options.timeout;
  TD_ASSIGN_OR_RETURN(Published wanted, AwaitVersion(client, name, options, give_up));
  while (true) {
    absl::StatusOr<Pinned> pinned = Pin(client, wanted, options.download.call);
    if (ReasonOf(pinned.status()) != Reason::kNameNotFound) return pinned;
    TD_ASSIGN_OR_RETURN(Published next, AwaitVersion(client, name, options, give_up));
    if (next.folder == wanted.folder) {
      return WithContext(pinned.status(),
                         absl::StrCat("version ", wanted.summary.version, " of ", Quote(name),
                                      " lacks a part; are all its servers listed?"));
    }
    wanted = std::move(next);
  }
}

const RemoteTensorDict& PartOf(const Json& piece, const Pinned& pinned) {
  return pinned.parts.at(piece.at("part").get<size_t>());
}

// Otherwise part of the tensor would be memory that was never written.
absl::Status CheckCover(const Json& pieces, const std::vector<int64_t>& shape) {
  TD_ASSIGN_OR_RETURN(int64_t left, CountElements(shape));
  for (const Json& piece : pieces) {
    TD_ASSIGN_OR_RETURN(const int64_t count,
                        CountElements(piece.at("sizes").get<std::vector<int64_t>>()));
    left -= count;
    if (left < 0) break;
  }
  return left == 0 ? absl::OkStatus() : Malformed("its pieces do not make up its shape");
}

absl::StatusOr<at::Tensor> Assemble(const Json& entry, const Pinned& pinned,
                                    const DownloadOptions& download) {
  const auto shape = entry.at("shape").get<std::vector<int64_t>>();
  const std::optional<c10::ScalarType> dtype = ParseDtype(entry.at("dtype").get<std::string>());
  if (!dtype) return Malformed("unknown dtype ", entry.at("dtype").dump());
  TD_RETURN_IF_ERROR(CheckCover(entry.at("pieces"), shape));
  TD_ASSIGN_OR_RETURN(const at::Tensor whole, Allocate(shape, *dtype, download.device));
  for (const Json& piece : entry.at("pieces")) {
    TD_ASSIGN_OR_RETURN(
        const at::Tensor data,
        PartOf(piece, pinned).GetTensor(piece.at("entry").get<std::string>(), download));
    if (data.scalar_type() != *dtype ||
        data.sizes() != piece.at("sizes").get<std::vector<int64_t>>())
      return Malformed("a piece is not as the layout describes it");
    if (data.sizes() == whole.sizes()) return data;
    at::Tensor box = whole;
    for (int64_t dim = 0; dim < whole.dim(); ++dim)
      box = box.narrow(dim, piece.at("offsets").at(dim).get<int64_t>(), data.size(dim));
    box.copy_(data);
  }
  return whole;
}

absl::StatusOr<TensorDict> Download(const Pinned& pinned, const DownloadOptions& download) {
  TensorDict state;
  std::map<Json, at::Tensor> by_pieces;  // Tied tensors list the same pieces.
  for (const Json& entry : pinned.entries) {
    const auto key = entry.at("key").get<std::string>();
    const Json& pieces = entry.at("pieces");
    if (entry.at("dtype").is_null()) {
      const Json& piece = pieces.at(0);
      TD_ASSIGN_OR_RETURN(
          const NonTensor value,
          PartOf(piece, pinned).GetNonTensor(piece.at("entry").get<std::string>(), download));
      TD_RETURN_IF_ERROR(state.Set(key, value));
      continue;
    }
    at::Tensor& tensor = by_pieces[Json::array({pieces, entry.at("shape"), entry.at("dtype")})];
    if (!tensor.defined()) {
      TD_ASSIGN_OR_RETURN(tensor,
                          WithContext(Assemble(entry, pinned, download), "key " + Quote(key)));
    }
    TD_RETURN_IF_ERROR(state.Set(key, tensor));
  }
  return state;
}

}  // namespace

absl::StatusOr<std::vector<WeightsVersion>> Client::Versions(std::string_view name,
                                                             const CallOptions& call) const {
  TD_ASSIGN_OR_RETURN(const Manifest manifest,
                      CatchErrors([&] { return ReadManifest(*this, name, call); }));
  std::vector<WeightsVersion> versions;
  versions.reserve(manifest.versions.size());
  for (const Published& published : manifest.versions) versions.push_back(published.summary);
  return versions;
}

absl::StatusOr<LoadedWeights> Client::Load(std::string_view name,
                                           const LoadOptions& options) const {
  if (options.version && options.newer_than > 0)
    return Error(Reason::kInvalidValue, "version and newer_than exclude each other");
  return CatchErrors([&]() -> absl::StatusOr<LoadedWeights> {
    TD_ASSIGN_OR_RETURN(const Pinned pinned, AwaitAndPin(*this, name, options));
    TD_ASSIGN_OR_RETURN(TensorDict state, Download(pinned, options.download));
    return LoadedWeights{pinned.version, std::move(state)};
  });
}

// A part's name gives the version of the manifest that its publisher started from. A later one
// belongs to a publisher that has made the name anew.
absl::Status Client::DeleteParts(std::string_view name, uint64_t last_version,
                                 const CallOptions& call) const {
  const std::string prefix = absl::StrCat(
      ".weights/", absl::StrReplaceAll(name, {{"%", "%25"}, {"/", "%2F"}, {"{", "%7B"}}), "/");
  absl::Status failure;  // One server's does not keep the others from freeing their memory.
  for (const Client& server : servers()) {
    const absl::StatusOr<std::vector<TensorDictInfo>> infos = server.List(call);
    failure.Update(infos.status());
    if (!infos.ok()) continue;
    for (const TensorDictInfo& info : *infos) {
      std::string_view rest = info.name;
      uint64_t base = 0;
      if (!absl::ConsumePrefix(&rest, prefix) ||
          !absl::SimpleAtoi(rest.substr(0, rest.find('-')), &base) || base > last_version)
        continue;
      const absl::Status status = server.Delete(info.name, {.call = call});
      if (ReasonOf(status) != Reason::kNameNotFound) failure.Update(status);
    }
  }
  return WithContext(
      failure,
      absl::StrCat(Quote(name),
                   " is deleted, but some of its parts are left; delete the names that start with ",
                   Quote(prefix)));
}

}  // namespace tdserve
