mod chains;
mod kernel_client;
mod nbd_daemon;
mod selinux;

mod krbd {
    crate::node::scenarios!(
        "rbd",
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

mod nbd {
    crate::node::scenarios!(
        "rbd-nbd",
        limits::bite_and_follow_changes,
        filesystems::a_namespace_keeps_its_images_apart
    );
}
