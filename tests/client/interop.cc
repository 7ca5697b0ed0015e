// The C++ half of the test that both SDKs read what the other wrote.
//
//   tdserve_interop HOST:PORT [--with-float4]
//
// Stores every kind of entry as "from C++", and fails unless "from Python" holds the same. The
// tests of release 0.1.0 run it too, and that had no float4.

#include <iostream>

#include "core/base/shape.h"
#include "tdserve/client.h"
#include "tests/support/testing.h"

namespace tdserve {
namespace {

TensorDict EveryKind(bool with_float4) {
  using Plain = NonTensorValue;
  TensorDict td =
      TensorDict::FromEntries(
          {{"empty", at::empty({2, 0})},
           {"jagged", Jagged({{1}, {2, 3}})},
           {"jagged later", JaggedTensor::Create(Counting({2, 3}), Longs({0, 1, 3}), 2).value()},
           {"shared", NonTensor::Shared(Plain::Map{{"z", Plain::List{{}, true, -1, 2.5}},
                                                   {"a", Plain::Bytes{"\xff"}}})},
           {"strings", Strings({"é", ""})},
           {"subtree", Dict({}, {2, 5})},
           {"stack", Stack({Dict({{"x", Longs({1})}}), Dict({{"x", Longs({2, 3})}})})},
           {"stack across",
            Stack({Dict({{"a", Longs({1, 2})}}, {2}), Dict({{"b", Strings({"p", "q"})}}, {2})},
                  1)}},
          {2}, {.names = {"row"}})
          .value();
  for (const c10::ScalarType dtype : AllDtypes()) {
    if (dtype == at::kFloat4_e2m1fn_x2 && !with_float4) continue;
    // Nothing can be cast to pairs of 4-bit numbers.
    const c10::ScalarType castable = dtype == at::kFloat4_e2m1fn_x2 ? at::kByte : dtype;
    EXPECT_OK(
        td.Set({"dtypes", std::string(DtypeName(dtype))}, Floats({1, 4}).to(castable).view(dtype)));
  }
  const TensorDict dtypes = td.At("dtypes").value();
  EXPECT_OK(td.Set("dtypes", dtypes.Select(dtypes.Keys({.sort = true}).List()).value()));
  return td;
}

}  // namespace
}  // namespace tdserve

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const tdserve::Client client = tdserve::Client::Connect(argc > 1 ? argv[1] : "").value();
  const tdserve::TensorDict td =
      tdserve::EveryKind(argc > 2 && argv[2] == std::string("--with-float4"));
  const std::string read = tdserve::Dump(client["from Python"].Fetch());
  std::cerr << "read:     " << read << "\nexpected: " << tdserve::Dump(td) << '\n';
  return client.Put("from C++", td).ok() && read == tdserve::Dump(td) ? 0 : 1;
}
