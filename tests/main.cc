#include <cstdlib>

#include <ATen/Context.h>
#include <gmock/gmock.h>

int main(int argc, char** argv) {                          // NOLINT(bugprone-exception-escape)
  setenv("TDSERVE_CHECK_INVARIANTS", "1", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
  testing::InitGoogleMock(&argc, argv);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  auto generator = at::globalContext().defaultGenerator(at::kCPU);
  generator.set_current_seed(0);
  // Until then libtorch takes no memory for pinned, whichever test comes first.
  if (c10::is_privateuse1_backend_registered())
    at::globalContext().lazyInitDevice(c10::kPrivateUse1);
  return RUN_ALL_TESTS();
}
