//! The scenario for I/O limits.

use std::time::Instant;

use crate::support::*;

/// The test asserts only that writes are not faster than the limit, so a slow machine cannot make it fail.
pub fn io_limits_throttle_writes_and_follow_changes(lab: &Lab) {
    let (driver, spot) = (lab.driver_with(|command| _ = command.arg("--limit-interval=1s")), lab.spot("a"));
    let growing = [("baseWriteIops", "10"), ("writeIopsPerGiB", "5"), ("baseVolSizeBytes", "1073741824")];
    let id = driver.new_volume(csi::CreateVolumeRequest {
        mutable_parameters: strings(&growing),
        ..lab.request("v", GIB, &[("baseWriteIops", "1")])
    });
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));

    let is_krbd = lab.mounter == "rbd";
    let measure = |limit: u32| {
        if is_krbd {
            eventually("the kernel has the limit", || {
                shell("cat /sys/fs/cgroup/workloads/io.max").contains(&format!("wiops={limit}"))
            });
        } else {
            assert_eq!(
                lab.sh(&format!("rbd image-meta get {} conf_rbd_qos_write_iops_limit", lab.spec(&id))),
                limit.to_string()
            );
        }
        let (count, start) = (5 * limit, Instant::now());
        let enter = if is_krbd { "echo $$ >/sys/fs/cgroup/workloads/pod/cgroup.procs" } else { "" };
        shell(&format!("{enter}\ndd if=/dev/zero of={:?} bs=4K count={count} oflag=direct conv=notrunc", spot.target));
        let rate = f64::from(count) / start.elapsed().as_secs_f64();
        announce(&format!("{}: {rate:.1} writes a second under a limit of {limit}", lab.mounter));
        // librbd allows a burst of one second's writes, so the rate may be somewhat above the limit.
        assert!(rate < f64::from(limit) * 1.5);
    };
    measure(10);
    driver.expand(&id, 3 * GIB).unwrap();
    measure(20);
    driver.modify(&id, &[("maxWriteIops", "6")]).unwrap();
    measure(6);

    assert_refused(
        driver.modify(&id, &[("maxWriteIops", "7"), ("pool", "other")]),
        Code::InvalidArgument,
        "pool is immutable",
    );
    assert_eq!(lab.record(&id)["limits"]["maxWriteIops"], 6);
    driver.modify(&id, &[("maxWriteIops", "0"), ("baseWriteIops", "0"), ("writeIopsPerGiB", "0")]).unwrap();
    assert!(!lab.sh(&format!("rbd image-meta list {}", lab.spec(&id))).contains("conf_"));
    eventually("the kernel has no limit", || {
        !is_krbd || !shell("cat /sys/fs/cgroup/workloads/io.max").contains("wiops=6")
    });
    driver.take_down(&id, &spot);
}
