//! Nothing that a workload leaves on its volume keeps the volume from being unstaged or used again.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;

/// After a failure, undoes what the test has done to this machine's loop devices, which outlive the lab.
struct CleanUp<'a>(&'a Lab);

impl Drop for CleanUp<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let (instance, scratch) = (&self.0.instance, self.0.spot("clean-up").staging);
        let script = format!(
            "for pattern in /{instance}/ leftover-{instance}; do
               for name in $(grep -lF $pattern /sys/block/loop*/loop/backing_file | cut -d/ -f4); do
                 blockdev --setrw /dev/$name
                 for device in /dev/$name /dev/${{name}}p*; do
                   if mount $device {scratch:?}; then fsfreeze --unfreeze {scratch:?}; umount {scratch:?}; fi
                 done
                 partx --delete /dev/$name
                 if grep -F leftover-{instance} /sys/block/$name/loop/backing_file; then losetup --detach /dev/$name; fi
               done
             done"
        );
        let _ = Command::new("bash").args(["-c", &script]).output();
    }
}

/// Runs the script as a container would: on a mount of the volume that is gone afterwards. `$VOLUME` is the volume's
/// directory or device node, `$SCRATCH` an empty directory, and `$NAME` a name for files and devices.
fn run_workload(lab: &Lab, spot: &Spot, script: &str) -> String {
    let (root, target, name) = (lab.path("container"), &spot.target, format!("leftover-{}", lab.instance));
    // The mount point is removed at the end, which also detaches the copies in the mount namespaces of other tests.
    shell(&format!(
        "[[ -e /dev/loop-control ]] || modprobe loop
         mkdir -p {root:?}; mount -t tmpfs --make-private none {root:?}
         trap 'umount --lazy {root:?}; rmdir {root:?}' EXIT
         NAME={name} VOLUME={root:?}/{name} SCRATCH={root:?}/scratch; mkdir $SCRATCH
         if [[ -d {target:?} ]]; then mkdir $VOLUME; mount --bind --make-private {target:?} $VOLUME; else cp -a {target:?} $VOLUME; fi
         {script}"
    ))
}

fn new_volume(lab: &Lab, driver: &Driver, name: &str, capability: &csi::VolumeCapability) -> String {
    let volume_capabilities = vec![capability.clone()];
    driver.new_volume(csi::CreateVolumeRequest { volume_capabilities, ..lab.request(name, 64 * MIB, &[]) })
}

/// Asserts that the filesystem is not frozen. A write would hang on a frozen filesystem, but this check fails instead.
#[track_caller]
fn assert_thawed(path: &Path) {
    let outcome = shell(&format!("fsfreeze --unfreeze {path:?} 2>/dev/null && echo frozen || true"));
    assert_eq!(outcome, "", "{} was frozen", path.display());
}

pub fn a_frozen_filesystem_is_thawed_once_no_workload_has_it(lab: &Lab) {
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let (second, _clean_up) = (spot.sibling("second"), CleanUp(lab));
    for fs_type in ["ext4", "xfs"] {
        let capability = filesystem(fs_type);
        let id = new_volume(lab, &driver, fs_type, &capability);
        let freeze = || run_workload(lab, &spot, "fsfreeze --freeze $VOLUME");
        driver.bring_up(&id, &spot, &capability);
        write_file(spot.file(), 1);
        freeze();
        driver.take_down(&id, &spot);
        driver.bring_up(&id, &spot, &capability);
        assert_file(spot.file(), 1);

        // The freeze of a running workload is left alone, and no call hangs on it.
        driver.expand(&id, 400 * MIB).unwrap();
        freeze();
        assert_refused(driver.publish(&id, &second, &capability, false), Code::Unavailable, "fsfreeze --unfreeze");
        assert_refused(driver.node_expand(&id, &spot.target, 400 * MIB), Code::Unavailable, "is frozen");
        assert!(driver.abnormal_condition(&id, &spot).is_some_and(|message| message.contains("is frozen")));
        driver.publish(&id, &second, &capability, true).unwrap();
        driver.unpublish(&id, &second).unwrap();
        shell(&format!("fsfreeze --unfreeze {:?}", spot.target));
        driver.publish(&id, &second, &capability, false).unwrap();
        driver.unpublish(&id, &second).unwrap();

        freeze();
        driver.unpublish(&id, &spot).unwrap();
        driver.publish(&id, &spot, &capability, false).unwrap();
        assert_thawed(&spot.target);

        // This is the state after an earlier release has unmounted the frozen filesystem and has failed to unmap its
        // device.
        freeze();
        driver.unpublish(&id, &spot).unwrap();
        shell(&format!("umount {:?}", spot.staging.join(&id)));
        driver.take_down(&id, &spot);
        driver.delete(&id).unwrap();
    }
}

pub fn an_ext4_that_uses_no_journal_counts_as_frozen_only_while_it_is_frozen(lab: &Lab) {
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let (second, _clean_up) = (spot.sibling("second"), CleanUp(lab));
    for (name, flags, parameters) in [
        ("none", &[][..], &[("mkfsOptions", "-O ^has_journal")][..]),
        ("noload", &["noload"], &[]),
        ("norecovery", &["norecovery"], &[]),
    ] {
        println!("{name}");
        let ext4 = mounted(Mode::SingleNodeMultiWriter, "ext4", flags);
        let id = driver.new_volume(lab.request(name, 64 * MIB, parameters));
        driver.bring_up(&id, &spot, &ext4);
        driver.stage(&id, &spot, &ext4).unwrap();
        driver.publish(&id, &second, &ext4, false).unwrap();
        driver.unpublish(&id, &second).unwrap();
        assert_eq!(driver.abnormal_condition(&id, &spot), None);

        run_workload(lab, &spot, "fsfreeze --freeze $VOLUME");
        let answer = driver.publish(&id, &second, &ext4, false);
        shell(&format!("fsfreeze --unfreeze {:?}", spot.target));
        assert_refused(answer, Code::Unavailable, "is frozen");

        driver.expand(&id, 128 * MIB).unwrap();
        let growth = driver.node_expand(&id, &spot.target, 128 * MIB);
        if rustix::thread::capabilities(None).unwrap().effective.contains(rustix::thread::CapabilitySet::SYS_RESOURCE) {
            growth.unwrap();
        } else {
            assert_refused(growth, Code::FailedPrecondition, "CAP_SYS_RESOURCE");
        }
        write_file(spot.file(), 1);
        driver.take_down(&id, &spot);
    }
}

pub fn mounts_inside_a_volume_are_unmounted_without_harm_to_other_workloads(lab: &Lab) {
    let (driver, ext4, _clean_up) = (lab.driver(), filesystem(""), CleanUp(lab));
    let (kubelet, outside) = (lab.path("kubelet"), lab.path("outside"));
    shell(&format!(
        "mkdir -p {kubelet:?}/staging {outside:?}; mount --bind --make-shared {kubelet:?} {kubelet:?}
         mount -t tmpfs --make-shared none {outside:?}; mkdir {outside:?}/pts; mount -t tmpfs none {outside:?}/pts"
    ));
    write_file(outside.join("pts/file"), 1);
    let spot = Spot { staging: kubelet.join("staging"), target: kubelet.join("target") };
    let (second, id) = (spot.sibling("second"), new_volume(lab, &driver, "v", &ext4));
    driver.bring_up(&id, &spot, &ext4);
    driver.publish(&id, &second, &ext4, false).unwrap();
    // A pod with bidirectional mount propagation can leave such mounts inside its volume.
    shell(&format!(
        "cd {:?}; mkdir dev data alias; mount --rbind {outside:?} dev; mount --bind data alias",
        second.target
    ));

    driver.unpublish(&id, &spot).unwrap();
    assert_file(second.target.join("dev/pts/file"), 1);
    driver.take_down(&id, &second);
    assert_file(outside.join("pts/file"), 1);
    driver.delete(&id).unwrap();
}

/// Runs each script as a workload on a new volume, and checks that the unstage frees the volume from whatever the
/// script has left on it.
fn unstage_after_each(lab: &Lab, capability: &csi::VolumeCapability, scripts: &[&str]) {
    let (driver, spot, _clean_up) = (lab.driver(), lab.spot("a"), CleanUp(lab));
    for (index, script) in scripts.iter().enumerate() {
        println!("{script}");
        let id = new_volume(lab, &driver, &index.to_string(), capability);
        driver.bring_up(&id, &spot, capability);
        run_workload(lab, &spot, script);
        driver.take_down(&id, &spot);
        let instance = &lab.instance;
        let left = shell(&format!(
            "grep -sF leftover-{instance} /proc/swaps /sys/block/*/{{loop/backing_file,dm/name}} || true"
        ));
        assert_eq!(left, "");
        driver.delete(&id).unwrap();
    }
}

pub fn loop_devices_and_immutable_files_in_a_filesystem_do_not_block_the_unstage(lab: &Lab) {
    unstage_after_each(
        lab,
        &filesystem(""),
        &[
            "truncate -s 8M $VOLUME/$NAME; losetup --find $VOLUME/$NAME",
            "truncate -s 8M $VOLUME/$NAME; mkfs.ext4 -q $VOLUME/$NAME; mount -o loop $VOLUME/$NAME $SCRATCH
             fsfreeze --freeze $SCRATCH; fsfreeze --freeze $VOLUME",
            "touch $VOLUME/file; chattr +i $VOLUME/file $VOLUME",
        ],
    );
}

pub fn a_loop_device_that_holds_the_target_is_detached_by_the_last_unpublish(lab: &Lab) {
    let (driver, spot, ext4, _clean_up) = (lab.driver(), lab.spot("a"), filesystem(""), CleanUp(lab));
    let id = new_volume(lab, &driver, "v", &ext4);
    driver.bring_up(&id, &spot, &ext4);
    let file = spot.target.join(format!("leftover-{}", lab.instance));
    let device = shell(&format!("truncate -s 8M {file:?}; losetup --find --show {file:?}"));

    // A device that is in use stays, and the error names its user.
    let user = fs::File::open(&device).unwrap();
    let refusal = driver.unpublish(&id, &spot);
    assert_refused(refusal, Code::FailedPrecondition, &format!("process {}", std::process::id()));
    drop(user);
    driver.take_down(&id, &spot);
    driver.delete(&id).unwrap();
}

pub fn devices_and_filesystems_on_a_raw_block_volume_do_not_block_the_unstage(lab: &Lab) {
    unstage_after_each(
        lab,
        &block(Mode::SingleNodeWriter),
        &[
            "cp -a $(losetup --find --show $VOLUME) $VOLUME-upper; losetup --find $VOLUME-upper",
            "mkfs.ext4 -q $VOLUME; mount $VOLUME $SCRATCH; fsfreeze --freeze $SCRATCH",
            "disk=/dev/$(basename $(readlink /sys/dev/block/$(stat -c %Hr:%Lr $VOLUME))); addpart $disk 1 2048 32768
             mkfs.ext4 -q ${disk}p1; mount ${disk}p1 $SCRATCH; fsfreeze --freeze $SCRATCH",
        ],
    );
}

/// This scenario runs only in the guest, because swap, device-mapper and md affect the whole machine.
pub fn swap_device_mapper_and_md_do_not_block_the_unstage(lab: &Lab) {
    let linear = "modprobe dm-mod; export DM_DISABLE_UDEV=1
                  dmsetup create $NAME --table \"0 65536 linear $(stat -c %Hr:%Lr $VOLUME) 0\"";
    unstage_after_each(
        lab,
        &block(Mode::SingleNodeWriter),
        &[
            "mkswap -q $VOLUME; swapon $VOLUME",
            &format!(
                "{linear}; dmsetup create $NAME-top --table \"0 32768 linear /dev/mapper/$NAME 0\"
                 mkfs.ext4 -q /dev/mapper/$NAME-top; mount /dev/mapper/$NAME-top $SCRATCH; fsfreeze --freeze $SCRATCH
                 dmsetup suspend $NAME"
            ),
            "modprobe raid1; echo md_$$ >/sys/module/md_mod/parameters/new_array; cd /sys/block/md_$$/md
             echo none >metadata_version; echo raid1 >level; echo 1 >raid_disks; stat -c %Hr:%Lr $VOLUME >new_dev
             echo 32768 >$(echo dev-*)/size; echo 0 >$(echo dev-*)/slot; echo active >array_state",
        ],
    );
    let in_file = "dd if=/dev/zero of=$VOLUME/$NAME bs=1M count=2 status=none; chmod 600 $VOLUME/$NAME
                   mkswap -q $VOLUME/$NAME; swapon $VOLUME/$NAME";
    unstage_after_each(&Lab::on(lab.cluster.borrowed(), lab.mounter), &filesystem(""), &[in_file]);
}

/// This scenario runs only in the guest, because swap affects the whole machine.
pub fn swap_under_a_sub_path_does_not_block_the_unstage(lab: &Lab) {
    let make_file = "mkdir -p $VOLUME/a/b; file=$VOLUME/a/b/$NAME
                     dd if=/dev/zero of=$file bs=1M count=2 status=none; chmod 600 $file; mkswap -q $file";
    unstage_after_each(
        lab,
        &filesystem(""),
        &[
            &format!("{make_file}; mount --bind $VOLUME/a $SCRATCH; swapon $SCRATCH/b/$NAME"),
            &format!("{make_file}; touch $SCRATCH/swap; mount --bind $file $SCRATCH/swap; swapon $SCRATCH/swap"),
        ],
    );
}

/// This scenario runs only in the guest, because md affects the whole machine.
pub fn an_md_array_on_a_read_only_volume_does_not_block_the_unstage(lab: &Lab) {
    let script = "modprobe raid1; echo md_$$ >/sys/module/md_mod/parameters/new_array; cd /sys/block/md_$$/md
                  echo none >metadata_version; echo raid1 >level; echo 1 >raid_disks; stat -c %Hr:%Lr $VOLUME >new_dev
                  echo 32768 >$(echo dev-*)/size; echo 0 >$(echo dev-*)/slot; echo readonly >array_state";
    let (driver, spot) = (lab.driver(), lab.spot("a"));
    let id = new_volume(lab, &driver, "v", &block(Mode::SingleNodeWriter));
    driver.bring_up(&id, &spot, &block(Mode::MultiNodeReaderOnly));
    run_workload(lab, &spot, script);
    driver.take_down(&id, &spot);
    driver.delete(&id).unwrap();
}

pub fn a_read_only_flag_ends_with_the_workload_that_set_it(lab: &Lab) {
    let (driver, spot, raw, _clean_up) =
        (lab.driver(), lab.spot("a"), block(Mode::SingleNodeMultiWriter), CleanUp(lab));
    let id = new_volume(lab, &driver, "v", &raw);
    driver.bring_up(&id, &spot, &raw);
    run_workload(lab, &spot, "blockdev --setro $VOLUME");
    assert_refused(driver.publish(&id, &spot.sibling("b"), &raw, false), Code::FailedPrecondition, "blockdev --setrw");
    assert!(write_device(&spot.target, 0, &pattern(1)).is_err());

    driver.unpublish(&id, &spot).unwrap();
    driver.bring_up(&id, &spot, &raw);
    write_device(&spot.target, 0, &pattern(1)).unwrap();

    // The driver must clear the flag before it unmaps, because a loop or nbd device would keep the flag for its next
    // volume.
    let flag = run_workload(lab, &spot, "blockdev --setro $VOLUME; echo /sys/dev/block/$(stat -c %Hr:%Lr $VOLUME)/ro");
    let paused_driver = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "unstage.unmap"));
    driver.unpublish(&id, &spot).unwrap();
    let mut at_unmap = String::new();
    std::thread::scope(|scope| {
        let unstage = scope.spawn(|| paused_driver.unstage(&id, &spot));
        eventually("the device is about to be unmapped", || paused_driver.is_paused());
        at_unmap = fs::read_to_string(&flag).unwrap();
        paused_driver.signal(rustix::process::Signal::CONT);
        unstage.join().unwrap().unwrap();
    });
    assert_eq!(at_unmap.trim(), "0");
    driver.delete(&id).unwrap();
}
