#include <doctest/doctest.h>

#include "launcher/base/status.hpp"
#include "launcher/net/seal.hpp"
#include "launcher/placement/host_list.hpp"

using namespace gpulaunch;

TEST_CASE("host lists are expanded as Slurm does") {
  CHECK(expand_host_list("a,gpu[08-10,7]-ib", "") == Strings{"a", "gpu08-ib", "gpu09-ib", "gpu10-ib", "gpu7-ib"});
  CHECK(expand_host_list("r[1-2]n[9-10]", "") == Strings{"r1n9", "r1n10", "r2n9", "r2n10"});
  for (const auto* bad : {"a[", "a[]", "a[2-1]", "a[x]", "a[0-99999]", "a[1-999]b[1-999]", "a[0-9223372036854775807]"})
    CHECK_THROWS_AS(expand_host_list(bad, ""), UsageError);
}

TEST_CASE("host files of MPI, DeepSpeed and PBS") {
  const std::vector<ListedHost> expected{{"a", 8}, {"me@b", 2}, {"c"}, {"fd00::1"}};
  CHECK(parse_host_file("a slots=8\nme@b:2\nc\nc\nfd00::1", "") == expected);
  CHECK(parse_host_file("\xEF\xBB\xBF# ours\r\n\r\n a\tSlots = 4 max_slots=9\rA:4\nme@b slots=2 # two\nc.\nfd00::1\n",
                        "") == expected);
  CHECK_THROWS_WITH(parse_host_file("a\nb slot=2", "f"), "f:2: after the host comes slots=N, and not 'slot'");
  CHECK_THROWS_WITH(parse_host_file("# none", "f"), "f: no host is listed");
}

TEST_CASE("a sealed frame opens once, in order, in one direction, on one connection, under one token") {
  const auto server = [](const char* token, const char* nonces) { return Seal(token, nonces, Seal::Side::server); };
  Seal client("token", "nonces", Seal::Side::client);
  const auto first = client.close("first");
  const auto second = client.close("second");
  CHECK_FALSE(contains(first, "first"));
  auto rightful = server("token", "nonces");
  CHECK(rightful.open(first) == "first");
  CHECK(Seal(rightful).open(second) == "second");
  CHECK_FALSE(rightful.open(first));
  CHECK_FALSE(server("token", "nonces").open(second));
  CHECK_FALSE(client.open(first));
  CHECK_FALSE(server("token", "others").open(first));
  CHECK_FALSE(server("taken", "nonces").open(first));
  auto forged = first;
  forged[0] ^= 1;
  CHECK_FALSE(server("token", "nonces").open(forged));
}
