#include "config/cores.h"

#include "tests/unit/scratch.h"

TestSuite(cores, .timeout = 60, .fini = scratch_remove);

Test(cores, the_tightest_cgroup_quota_counts) {
    ScratchPath mount = scratch_path(".");
    mkdir(scratch_path("pod").text, 0700);
    mkdir(scratch_path("pod/job").text, 0700);
    scratch_write("pod/job/cpu.max", "max 100000\n");
    scratch_write("cpu.cfs_quota_us", "-1\n");
    scratch_write("cpu.cfs_period_us", "100000\n");
    cr_expect_gt(cores_quota(mount.text, "/pod/job"), 1e9);
    scratch_write("pod/cpu.max", "250000 100000\n");
    cr_expect_eq(cores_quota(mount.text, "/pod/job"), 2.5);
    scratch_write("cpu.cfs_quota_us", "50000\n");
    cr_expect_eq(cores_quota(mount.text, "/pod/job"), 0.5);
}
