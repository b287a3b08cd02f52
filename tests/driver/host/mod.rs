mod blocks;
mod chains;
mod config;
mod controller;
mod deletion;
mod formatting;
mod groups;
mod ids;
mod listing;
mod mounts;
mod outages;
mod process;
mod recovery;
mod sanity;
mod snapshots;
mod topology;

mod fuse {
    crate::node::scenarios!(
        "rbd-fuse",
        limits::bite_and_follow_changes,
        snapshots::a_group_snapshot_is_one_instant,
        snapshots::copies_of_a_live_filesystem_work_beside_it,
        filesystems::a_namespace_keeps_its_images_apart,
        filesystems::a_static_volume_is_formatted_once,
        filesystems::synced_files_survive_a_crash_also_for_readers,
        guards::a_killed_call_is_finished_by_another_process,
        guards::a_lost_staging_mount_comes_back_under_a_running_workload,
        guards::publishing_needs_this_very_volume_staged,
    );
}
