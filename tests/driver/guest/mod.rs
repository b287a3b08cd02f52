//! The tests that run in a virtual machine, with krbd and rbd-nbd as the mounters.

mod chains;
mod encryption;
mod fencing;
mod fscrypt;
mod integrity;
mod kernel_client;
mod key_types;
mod moves;
mod nbd_daemon;
mod providers;
mod selinux;
mod takeover;

mod krbd {
    crate::node::scenarios!(
        all "rbd",
        dead_mounts::an_encrypted_mount_with_errors_is_staged_again_only_if_a_key_opens_the_volume,
        workload_cleanup::an_md_array_on_a_read_only_volume_does_not_block_the_unstage,
        workload_cleanup::swap_device_mapper_and_md_do_not_block_the_unstage,
        workload_cleanup::swap_under_a_sub_path_does_not_block_the_unstage,
        snapshots::a_whole_lifecycle_of_a_volume_works_from_create_to_delete
    );

    #[test]
    #[ignore = "slow; --thorough runs it"]
    fn synced_files_survive_a_crash_with_every_other_feature() {
        let lab = crate::support::Lab::on(crate::support::Cluster::main(), "rbd");
        crate::node::crashes::synced_files_survive_a_crash_with_every_other_feature(&lab);
    }
}

mod nbd {
    crate::node::scenarios!(
        "rbd-nbd",
        snapshots::a_whole_lifecycle_of_a_volume_works_from_create_to_delete,
        workload_cleanup::a_read_only_flag_ends_with_the_workload_that_set_it,
        limits::io_limits_throttle_writes_and_follow_changes,
        filesystems::volumes_of_the_same_name_in_different_rados_namespaces_are_separate
    );
}
