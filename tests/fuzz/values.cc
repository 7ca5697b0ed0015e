// The two readers of values. What either accepts must survive the wire unchanged.

#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include <nlohmann/json.hpp>

#include "core/base/errors.h"
#include "core/base/file.h"
#include "proto/codec/value_stream.h"
#include "proto/files/checksum.h"
#include "tdserve/safetensors.h"
#include "tests/fuzz/targets.h"
#include "tests/support/random_tree.h"

namespace tdserve::fuzz {
namespace {

TensorDict Tree(uint32_t seed) {
  RandomTrees random(seed, {});
  return random.Tree(random.BatchSize(), /*depth=*/1);
}

void RequireRoundTrip(const Value& value) {
  const absl::StatusOr<v1::ValueChunk> sent = EncodeWhole(value);
  Require(sent.ok(), sent.status().message());
  const absl::StatusOr<Value> received = DecodeWhole(*sent, c10::kCPU);
  Require(received.ok(), received.status().message());
  Require(EncodeWhole(*received)->SerializeAsString() == sent->SerializeAsString(),
          "the value changed");
}

// Otherwise no changed manifest would get past its checksum.
void Reseal(std::string& file) {
  constexpr std::string_view kField = R"("tdserve_checksum":")";
  const size_t field = file.find(kField);
  const size_t start = file.find(R"("tdserve":")");
  if (field == std::string::npos || start >= field || field < start + 12) return;
  const auto manifest = nlohmann::json::parse(file.substr(start + 10, field - start - 11), nullptr,
                                              /*allow_exceptions=*/false);
  if (manifest.is_string())
    file.replace(field + kField.size(), 16, Checksum().Add(manifest.get<std::string>()).Digest());
}

}  // namespace

// The first byte says where the payload is cut into two chunks.
void Wire(std::string_view input) {
  v1::ValueChunk first;
  if (input.empty() || !first.ParseFromString(input.substr(1))) return;
  v1::ValueChunk second;
  const size_t cut = static_cast<uint8_t>(input[0]);
  second.set_payload(first.payload().Subcord(cut, SIZE_MAX));
  first.set_payload(first.payload().Subcord(0, cut));
  const auto read = [&]() -> absl::StatusOr<Value> {
    const SmallServer server;
    ValueReader reader(c10::kCPU);
    TD_RETURN_IF_ERROR(reader.Add(first));
    TD_RETURN_IF_ERROR(reader.Add(second));
    return reader.Finish();
  };
  const absl::StatusOr<Value> value = read();
  value.ok() ? RequireRoundTrip(*value) : RequireExpected(value.status());
}

std::string WireSeed(uint32_t seed) {
  return static_cast<char>(seed) + EncodeWhole(Tree(seed))->SerializeAsString();
}

void Safetensors(std::string_view input) {
  static const int descriptor = memfd_create("input", 0);
  std::string bytes(input);
  Reseal(bytes);
  Require(ftruncate(descriptor, 0) == 0 &&
              pwrite(descriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "writing the input");
  const auto load = [] {
    const SmallServer server;
    return LoadSafetensors(absl::StrCat("/proc/self/fd/", descriptor));
  };
  const absl::StatusOr<TensorDict> td = load();
  td.ok() ? RequireRoundTrip(*td) : RequireExpected(td.status());
}

std::string SafetensorsSeed(uint32_t seed) {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / absl::StrCat("tdserve-seed-", getpid());
  Require(SaveSafetensors(Tree(seed), path).ok(), "saving a seed");
  std::string file = File::Read(path).value();
  std::filesystem::remove(path);
  // Every other one becomes a plain file, whose metadata is nobody's manifest.
  for (size_t at = 0; seed % 2 == 0 && (at = file.find("tdserve", at)) != std::string::npos;)
    file[at] = 'x';
  return file;
}

}  // namespace tdserve::fuzz
