//! After a crash, a staged volume shows every file that a plain `mount` would show.

use std::fs;

use crate::support::*;

const FILES: u8 = 20;

/// A filesystem type and its `mkfsOptions`.
type Variant = (&'static str, &'static str);

/// The filesystem features that change how synced data is found after a crash.
const USUAL: [Variant; 4] =
    [("ext4", "-O fast_commit"), ("ext4", "-O ^has_journal"), ("ext3", ""), ("xfs", "-K -m rmapbt=1")];

/// The remaining features of ext4(5) and mkfs.xfs(8). Each entry switches a feature away from the state that the driver
/// gives it by default.
const OTHERS: [Variant; 43] = [
    ("ext4", ""),
    ("ext4", "-b 4096 -O fast_commit,inline_data"),
    ("ext4", "-O ^64bit"),
    ("ext4", "-b 4096 -O bigalloc"),
    ("ext4", "-O casefold"),
    ("ext4", "-O ^dir_index"),
    ("ext4", "-O ^dir_nlink"),
    ("ext4", "-O ea_inode"),
    ("ext4", "-O encrypt"),
    ("ext4", "-O ^ext_attr"),
    ("ext4", "-O ^extent,^64bit"),
    ("ext4", "-O ^extra_isize"),
    ("ext4", "-O ^filetype"),
    ("ext4", "-O ^flex_bg"),
    ("ext4", "-O ^huge_file"),
    ("ext4", "-O inline_data"),
    ("ext4", "-O large_dir"),
    ("ext4", "-O ^large_file"),
    ("ext4", "-O meta_bg,^resize_inode"),
    ("ext4", "-O ^metadata_csum"),
    ("ext4", "-O ^metadata_csum,uninit_bg"),
    ("ext4", "-O metadata_csum_seed"),
    ("ext4", "-O mmp -E mmp_update_interval=1"),
    ("ext4", "-O orphan_file"),
    ("ext4", "-O project"),
    ("ext4", "-O quota"),
    ("ext4", "-O ^sparse_super,^resize_inode"),
    ("ext4", "-O sparse_super2"),
    ("ext4", "-O stable_inodes"),
    ("ext4", "-b 4096 -O verity"),
    ("xfs", ""),
    ("xfs", "-K -m crc=0"),
    ("xfs", "-K -m crc=0 -n ftype=0 -i projid32bit=0 -l lazy-count=0"),
    ("xfs", "-K -m finobt=0"),
    ("xfs", "-K -m reflink=0"),
    ("xfs", "-K -m bigtime=0"),
    ("xfs", "-K -m inobtcount=0"),
    ("xfs", "-K -i sparse=0"),
    ("xfs", "-K -i nrext64=1"),
    ("xfs", "-K -n version=ci"),
    ("xfs", "-K -b size=1024 -n size=8192"),
    ("xfs", "-K -s size=4096"),
    ("xfs", "-K -d su=64k,sw=4 -l su=64k"),
];

/// What happens to the volume between the crash and the next staging.
#[derive(Clone, Copy, Debug)]
enum AfterCrash {
    Nothing,
    StagedReadOnly,
    Expanded,
    RepairRequested,
}

pub fn synced_files_survive_a_crash_with_the_usual_features(lab: &Lab) {
    let driver = lab.driver();
    let every_sequel =
        [AfterCrash::Nothing, AfterCrash::StagedReadOnly, AfterCrash::Expanded, AfterCrash::RepairRequested];
    crash_and_stage(lab, &driver, USUAL[0], &every_sequel);
    for variant in &USUAL[1..] {
        crash_and_stage(lab, &driver, *variant, &[AfterCrash::Nothing]);
    }
}

pub fn synced_files_survive_a_crash_with_every_other_feature(lab: &Lab) {
    let driver = lab.driver();
    for variant in OTHERS {
        crash_and_stage(lab, &driver, variant, &[AfterCrash::Nothing]);
    }
}

/// Simulates a crash with a snapshot of the mounted filesystem, which holds what a crash would leave. Then restores and
/// stages the snapshot once for each entry of `sequels`.
fn crash_and_stage(lab: &Lab, driver: &Driver, (fs_type, options): Variant, sequels: &[AfterCrash]) {
    let (name, spot, writing) = (format!("{fs_type} {options}"), lab.spot("a"), filesystem(fs_type));
    println!("{name}");
    let size = if fs_type == "xfs" { GIB } else { 64 * MIB };
    let id = driver.new_volume(csi::CreateVolumeRequest {
        volume_capabilities: vec![writing.clone()],
        ..lab.request(&name, size, &[("mkfsOptions", options)])
    });
    if let Err(refusal) = driver.stage(&id, &spot, &writing) {
        assert!(refusal.message().contains("refused to mount"), "{refusal}");
        assert_kernel_lacks_feature(lab, driver, &id);
        skip_part(&format!("a crash of {name}"), "this kernel cannot mount a filesystem with that feature");
        return driver.delete(&id).unwrap();
    }
    driver.publish(&id, &spot, &writing, false).unwrap();
    for seed in 0..FILES {
        write_file(spot.target.join(seed.to_string()), seed);
    }
    let snapshot = driver.snapshot(&name, &id).unwrap();
    driver.take_down(&id, &spot);

    for sequel in sequels {
        println!("{sequel:?}");
        let copy = driver.new_volume(csi::CreateVolumeRequest {
            volume_capabilities: vec![writing.clone()],
            ..lab.copy_request(&format!("{name} {sequel:?}"), size, &snapshot)
        });
        let mut capability = writing.clone();
        match sequel {
            AfterCrash::Nothing => {}
            AfterCrash::StagedReadOnly => capability = mounted(Mode::MultiNodeReaderOnly, fs_type, &[]),
            AfterCrash::Expanded => _ = driver.expand(&copy, 2 * size).unwrap(),
            AfterCrash::RepairRequested => _ = lab.ask(&["repair", &copy]),
        }
        driver.bring_up(&copy, &spot, &capability);
        let lost = (0..FILES).filter(|seed| fs::read(spot.target.join(seed.to_string())).ok() != Some(pattern(*seed)));
        let (lost, total_bytes) = (lost.count(), driver.total_bytes(&copy, &spot));
        driver.take_down(&copy, &spot);
        assert_eq!(lost, 0, "synced files of {name} are lost after {sequel:?}");
        assert_eq!(total_bytes > size, matches!(sequel, AfterCrash::Expanded));
        if !matches!(sequel, AfterCrash::RepairRequested) {
            driver.delete(&copy).unwrap();
        }
    }
    driver.delete_snapshot(&snapshot).unwrap();
    driver.delete(&id).unwrap();
}

fn assert_kernel_lacks_feature(lab: &Lab, driver: &Driver, id: &str) {
    let (raw, mount_point) = (lab.spot("raw"), lab.spot("own mount").staging);
    driver.bring_up(id, &raw, &block(Mode::SingleNodeWriter));
    let outcome = shell(&format!("mount {:?} {mount_point:?} && umount {mount_point:?} || echo refused", raw.target));
    driver.take_down(id, &raw);
    assert_eq!(outcome, "refused", "the kernel mounts a filesystem that the driver does not");
}
