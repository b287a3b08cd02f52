//! Tests of what e2fsck and resize2fs may do to a volume.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::node::crashes;
use crate::node::filesystems::filled_volume;
use crate::support::*;

#[test]
fn the_repairs_that_e2fsck_makes_are_logged() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = filled_volume(&lab, &driver, "v", "ext4");
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    shell(&format!("printf 'sif file links_count 7\\nssv state 2\\n' | debugfs -w -f - {:?}", spot.target));
    driver.take_down(&id, &spot);

    driver.bring_up(&id, &spot, &filesystem(""));
    assert_file(spot.file(), 1);
    driver.take_down(&id, &spot);
    assert!(driver.log().contains("ref count is 7, should be 1"), "the log lacks the repair");
}

/// Starts a driver without CAP_SYS_RESOURCE. Such a driver must grow an ext4 filesystem before mounting it.
fn driver_that_grows_offline(lab: &Lab, tools: &str) -> Driver {
    let mut command = Command::new("setpriv");
    command.arg("--bounding-set=-sys_resource").arg(lab.command().get_program()).args(lab.command().get_args());
    command.env("PATH", format!("{tools}:/usr/sbin:/usr/bin"));
    Driver::start(&lab.path(""), command)
}

#[test]
fn a_growth_of_an_unmounted_ext4_that_is_cut_short_is_finished_by_the_next_staging() {
    let lab = Lab::new();
    let (spot, tools) = (lab.spot("a"), lab.path("tools"));
    fs::create_dir(&tools).unwrap();
    // resize2fs writes the tables with pwrite64, and changes the superblock piece by piece with write.
    let tables = (1..300).step_by(rounds(140, 10)).map(|count| ("pwrite64", count));
    let superblock = (1..12).step_by(rounds(3, 1)).map(|count| ("write", count));
    for (call, count) in tables.chain(superblock) {
        println!("killed at {call} number {count}");
        // The wrapper script kills the driver too, as the end of the driver's container would.
        let script = format!(
            "#!/bin/sh\nstrace -o /dev/null -e inject={call}:signal=KILL:when={count} /usr/sbin/resize2fs \"$@\"\nkill -KILL $PPID\n"
        );
        fs::write(tools.join("script"), script).unwrap();
        fs::set_permissions(tools.join("script"), fs::Permissions::from_mode(0o755)).unwrap();
        // Another process copies the script. A file cannot be executed while it is open for writing, and a fork in
        // another test thread could keep it open.
        shell(&format!("cp {tools:?}/script {tools:?}/resize2fs"));

        let doomed = driver_that_grows_offline(&lab, &text(&tools));
        let id = filled_volume(&lab, &doomed, &format!("{call} {count}"), "ext4");
        doomed.expand(&id, 96 * MIB).unwrap();
        doomed.stage(&id, &spot, &filesystem("")).unwrap_err();
        doomed.stop(Signal::KILL);

        let driver = driver_that_grows_offline(&lab, "/usr/sbin");
        retry(|| driver.stage(&id, &spot, &filesystem("")));
        driver.publish(&id, &spot, &filesystem(""), false).unwrap();
        assert_file(spot.file(), 1);
        assert!(driver.total_bytes(&id, &spot) > 64 * MIB);
        driver.take_down(&id, &spot);
        let dump = lab.path(&format!("{call}-{count}"));
        lab.sh(&format!("rbd export --no-progress {} {dump:?}; e2fsck -fn {dump:?}; rm {dump:?}", lab.spec(&id)));
    }
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn synced_files_survive_a_crash_with_every_other_feature() {
    crashes::synced_files_survive_a_crash_with_every_other_feature(&Lab::new());
}

#[test]
fn a_journal_that_the_kernel_refuses_is_discarded_only_by_a_repair() {
    let lab = Lab::new();
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = filled_volume(&lab, &driver, "v", "ext4");
    driver.bring_up(&id, &spot, &block(Mode::SingleNodeWriter));
    let damage = "feature needs_recovery\\nzap_block -f <8> -p 1 0\\n";
    shell(&format!("printf '{damage}' | debugfs -w -f - {:?}", spot.target));
    driver.take_down(&id, &spot);

    assert_refused(driver.stage(&id, &spot, &filesystem("")), Code::FailedPrecondition, "journal cannot be replayed");
    lab.ask(&["repair", &id]);
    driver.bring_up(&id, &spot, &filesystem(""));
    assert_file(spot.file(), 1);
    driver.take_down(&id, &spot);
}
