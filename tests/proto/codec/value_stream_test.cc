#include "proto/codec/value_stream.h"

#include <google/protobuf/text_format.h>

#include "core/base/errors.h"
#include "tests/support/random_tree.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

std::vector<v1::ValueChunk> ChunksOf(const Value& value) {
  const auto writer = ValueWriter::Create(value).value();
  std::vector<v1::ValueChunk> chunks;
  while (!writer->done()) EXPECT_OK(writer->Next(chunks.emplace_back()));
  return chunks;
}

// Decodes entries in text format, followed by `payload`.
absl::StatusOr<Value> Decode(const std::string& entries, const std::string& payload = "") {
  v1::ValueChunk chunk;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(entries, &chunk));
  chunk.set_entry_count(chunk.entries_size());
  chunk.set_payload_bytes(std::ssize(payload));
  chunk.set_payload(payload);
  return DecodeWhole(chunk, c10::kCPU);
}

// A tensordict with one entry, "x", that has these fields.
absl::StatusOr<Value> DecodeLeaf(const std::string& fields, const std::string& payload = "") {
  return Decode("entries { kind: KIND_TENSORDICT } entries { key: 'x' " + fields + " }", payload);
}

class Codec : public DeviceTest {};
ON_EACH_DEVICE(Codec);

TEST_P(Codec, RandomTreesSurviveBeingCutAnywhere) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    RandomTrees random(seed, {});
    const TensorDict td = random.Tree(random.BatchSize());
    v1::ValueChunk whole = EncodeWhole(OnDevice(td)).value();
    const std::string payload(whole.payload());
    whole.clear_payload();
    ValueReader reader(device());
    ASSERT_OK(reader.Add(whole));
    for (size_t sent = 0; sent < payload.size();) {
      v1::ValueChunk piece;
      piece.set_payload(payload.substr(sent, 1 + random.Below(40)));
      sent += piece.payload().size();
      ASSERT_OK(reader.Add(piece));
    }
    EXPECT_SAME(reader.Finish(), td) << "seed " << seed;
  }
}

TEST_P(Codec, LeavesAroundTheChunkSizeRoundTrip) {
  TensorDict td;
  for (const int64_t bytes : {kChunkBytes - 1, int64_t{1}, kChunkBytes, int64_t{40'000},
                              (2 * kChunkBytes) + 1, kChunkBytes / 2}) {
    ASSERT_OK(td.Set(absl::StrCat(bytes), Counting({bytes}).remainder(251).to(at::kByte)));
    ASSERT_OK(td.Set(absl::StrCat("name of ", bytes), NonTensor::Shared(bytes)));
  }
  ValueReader reader(device());
  for (v1::ValueChunk& chunk : ChunksOf(OnDevice(td))) {
    EXPECT_LE(chunk.payload().size(), kChunkBytes);
    ASSERT_OK(reader.Add(chunk));
  }
  EXPECT_SAME(reader.Finish(), td);
  EXPECT_EQ(PinnedBuffersInUse(), 0);
}

TEST_P(Codec, PaddingBetweenLeavesNeverCarriesOtherData) {
  const at::Tensor bytes = at::full({32}, 7, at::kByte).to(device());
  const v1::ValueChunk chunk =
      EncodeWhole(Dict({{"a", bytes.narrow(0, 0, 1)}, {"b", bytes.narrow(0, 16, 1)}})).value();
  EXPECT_EQ(chunk.payload(), "\7" + std::string(15, '\0') + "\7");
}

TEST(Encoding, LargeHostTensorsAreNotCopiedAndOutliveTheirOwner) {
  at::Tensor tensor = Counting({100'000});
  const void* address = tensor.const_data_ptr();
  const std::vector<v1::ValueChunk> chunks = ChunksOf(std::exchange(tensor, {}));
  EXPECT_EQ(chunks[0].payload().Chunks().begin()->data(), address);
  EXPECT_SAME(DecodeWhole(chunks[0], c10::kCPU), Counting({100'000}));
}

TEST(Encoding, AlikeMembersTravelAsColumns) {
  std::vector<TensorDict> members;
  members.reserve(1000);
  for (int64_t i = 0; i < 1000; ++i)
    members.push_back(Dict({{"x", Counting({i % 3, 2})}, {"r", Scalar(i)}}));
  const v1::ValueChunk chunk = EncodeWhole(Stack(members)).value();
  ASSERT_EQ(chunk.entries_size(), 4);
  EXPECT_EQ(chunk.entries(1).repeat(), 1000);
  EXPECT_THAT(chunk.entries(2).shape(), testing::ElementsAre(-1, 2));
  EXPECT_EQ(chunk.entries(3).data().length(), 8000);
}

TEST(Encoding, NonTensorDataThatCannotTravelIsRefusedByKey) {
  EXPECT_ERROR(EncodeWhole(Dict({{"s", NonTensor::Shared("\xff")}})), kInvalidValue, R"(key "s")");
  NonTensorValue deep;
  for (int i = 0; i < 30; ++i) deep = NonTensorValue::Map{{"k", deep}};
  EXPECT_SAME(DecodeWhole(EncodeWhole(NonTensor::Shared(deep)).value(), c10::kCPU),
              NonTensor::Shared(deep));
  EXPECT_ERROR(EncodeWhole(NonTensor::Shared(NonTensorValue::List(1, deep))), kLimitExceeded,
               "30 deep");
}

TEST(Decoding, BadTensorsAreRefusedByKey) {
  const std::string bytes(24, '\0');
  const std::string floats = "kind: KIND_TENSOR dtype: DTYPE_FLOAT32 ";
  EXPECT_SAME(DecodeLeaf(floats + "shape: 6 data { length: 24 }", bytes),
              Dict({{"x", at::zeros({6})}}));
  EXPECT_ERROR(DecodeLeaf(floats + "shape: 5 data { length: 24 }", bytes), kMalformed,
               R"(key "x": shape [5] needs 20 bytes, got 24)");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: [4294967296, 4294967296]"), kInvalidValue, "overflows");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: [0, 4294967296, 4294967296]"), kInvalidValue,
               "overflows");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: -2"), kInvalidValue, "negative");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: -1"), kMalformed, "varying sizes");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: 4 data { offset: 8 length: 16 }", bytes), kMalformed,
               "multiple of 16");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: 4 data { offset: 16 length: 16 }", bytes), kMalformed,
               "after the payload");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: 4 data { offset: -16 length: 16 }", bytes), kMalformed,
               "before");
  EXPECT_ERROR(DecodeLeaf(floats + "shape: 1 data { length: 4 }", bytes), kMalformed,
               "account for 4 bytes");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_TENSOR dtype: 99"), kMalformed, "unknown dtype 99");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_TENSOR"), kMalformed, "unknown dtype 0");
  EXPECT_ERROR(DecodeLeaf("kind: 42"), kMalformed, "unknown kind");
}

TEST(Decoding, BadJaggedAndNonTensorDataAreRefused) {
  const std::string jagged =
      "kind: KIND_JAGGED_TENSOR dtype: DTYPE_UINT8 row_offsets { length: 16 } data { offset: 16 "
      "length: 2 } ";
  const auto payload = [](char last_offset) {
    return std::string(8, '\0') + last_offset + std::string(7, '\0') + "ab";
  };
  EXPECT_OK(DecodeLeaf(jagged + "shape: [1, -1]", payload(2)));
  EXPECT_ERROR(DecodeLeaf(jagged + "shape: [1, -1]", payload(3)), kMalformed,
               "needs 3 bytes, got 2");
  EXPECT_ERROR(DecodeLeaf(jagged + "shape: [2, -1]", payload(2)), kMalformed, "row offsets");
  EXPECT_ERROR(DecodeLeaf(jagged + "shape: [1, 2]", payload(2)), kMalformed, "one -1");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_NON_TENSOR_STACK shape: 2"), kMalformed,
               "expected 2 non-tensor values, got 0");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_NON_TENSOR_DATA data { length: 1 }", "\xff"), kMalformed,
               "NonTensorList");
}

TEST(Decoding, BadStructureIsRefused) {
  const std::string dict = "entries { kind: KIND_TENSORDICT } ";
  const std::string stack = "entries { kind: KIND_LAZY_STACK } ";
  EXPECT_ERROR(Decode(""), kMalformed, "entry_count");
  EXPECT_ERROR(Decode(dict + dict + dict), kMalformed, R"("" twice)");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_TENSORDICT parent: 1"), kMalformed, "does not come before");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_LIST"), kMalformed, "cannot hold a list");
  EXPECT_ERROR(DecodeLeaf("kind: KIND_TENSORDICT repeat: 2"), kMalformed, "cannot be repeated");
  EXPECT_ERROR(Decode("entries { kind: KIND_TENSORDICT shape: 2 } " + dict), kIncompatible,
               "batch size [2]");
  EXPECT_ERROR(Decode(stack), kMalformed, "no members");
  EXPECT_ERROR(Decode(stack + "entries { kind: KIND_TENSORDICT repeat: 4000000000 }"),
               kLimitExceeded, "8388608");
  std::string deep = dict;
  for (int parent = 0; parent < 100; ++parent)
    absl::StrAppend(&deep, "entries { kind: KIND_TENSORDICT parent: ", parent, " }");
  EXPECT_ERROR(Decode(deep), kLimitExceeded, "limit of 64 (--max-key-depth)");
}

TEST(Decoding, AValueMustHaveExactlyItsDeclaredLength) {
  v1::ValueChunk chunk = EncodeWhole(Counting({4})).value();
  chunk.set_payload(std::string(31, '\0'));
  EXPECT_ERROR(DecodeWhole(chunk, c10::kCPU), kMalformed, "cut off after 31 of 32 bytes");
  chunk.set_payload(std::string(33, '\0'));
  EXPECT_ERROR(DecodeWhole(chunk, c10::kCPU), kMalformed, "more than the declared 32");
  chunk.set_entry_count(2);
  EXPECT_ERROR(DecodeWhole(chunk, c10::kCPU), kMalformed, "before the last entry");
}

}  // namespace
}  // namespace tdserve
