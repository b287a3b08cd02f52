mod config;
mod controller;
mod deletion;
mod formatting;
mod ids;
mod mounts;
mod outages;
mod process;
mod recovery;
mod sanity;

mod fuse {
    crate::node::scenarios!(
        "rbd-fuse",
        filesystems::a_namespace_keeps_its_images_apart,
        filesystems::a_static_volume_is_formatted_once,
        filesystems::synced_files_survive_a_crash_also_for_readers,
        guards::a_killed_call_is_finished_by_another_process,
        guards::a_lost_staging_mount_comes_back_under_a_running_workload,
        guards::publishing_needs_this_very_volume_staged,
    );
}
