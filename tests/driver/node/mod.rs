//! Scenarios that every mounter must pass.

pub mod block;
pub mod crashes;
pub mod dead_mounts;
pub mod filesystems;
pub mod guards;
pub mod limits;
pub mod lost_writers;
pub mod one_writer;
pub mod snapshots;
pub mod upgrade;
pub mod workload_cleanup;

/// Defines a test for each scenario that every mounter runs, and for each scenario in the arguments. `all` adds the
/// scenarios that rbd-nbd leaves out, because rbd-nbd starts slowly under emulation.
macro_rules! scenarios {
    (all $mounter:literal $(, $module:ident::$name:ident)*) => {
        $crate::node::scenarios!($mounter,
            crashes::synced_files_survive_a_crash_with_the_usual_features,
            dead_mounts::a_filesystem_that_has_stopped_is_refused_while_in_use_and_then_staged_anew,
            dead_mounts::a_fenced_mount_is_refused_while_in_use_and_then_staged_anew,
            dead_mounts::a_lost_staging_mount_of_a_stopped_filesystem_is_refused_while_in_use,
            dead_mounts::an_aborted_journal_is_refused_even_with_errors_continue,
            workload_cleanup::a_frozen_filesystem_is_thawed_once_no_workload_has_it,
            workload_cleanup::loop_devices_and_immutable_files_in_a_filesystem_do_not_block_the_unstage,
            workload_cleanup::devices_and_filesystems_on_a_raw_block_volume_do_not_block_the_unstage,
            workload_cleanup::a_read_only_flag_ends_with_the_workload_that_set_it,
            filesystems::volumes_of_the_same_name_in_different_rados_namespaces_are_separate,
            filesystems::a_static_volume_is_formatted_once,
            filesystems::synced_files_survive_a_crash_also_if_the_volume_is_staged_read_only,
            guards::a_killed_stage_or_unstage_is_finished_by_another_process,
            guards::a_lost_staging_mount_comes_back_under_a_running_workload,
            guards::a_publish_is_refused_unless_the_same_volume_is_staged_at_the_staging_path,
            one_writer::exactly_one_of_two_racing_nodes_stages_the_volume,
            snapshots::a_group_snapshot_captures_all_volumes_at_the_same_instant,
            snapshots::clones_and_restores_of_a_mounted_filesystem_can_be_mounted_beside_it,
            upgrade::the_new_controller_works_with_old_and_new_node_plugins,
            upgrade::the_old_controller_works_with_old_and_new_node_plugins
            $(, $module::$name)*
        );
    };
    ($mounter:literal $(, $module:ident::$name:ident)* $(,)?) => {
        $crate::node::scenarios!(@each $mounter,
            block::a_raw_block_volume_is_written_expanded_and_read_back,
            block::a_raw_block_volume_is_shared_between_nodes,
            filesystems::an_ext4_volume_keeps_its_files_and_honours_its_mount_flags,
            filesystems::an_xfs_volume_is_staged_and_expanded_with_only_its_id,
            filesystems::readers_share_a_volume_and_keep_it_from_deletion,
            guards::a_second_writer_is_refused,
            upgrade::volumes_staged_by_0_1_outlive_an_upgrade,
            upgrade::volumes_staged_by_0_2_outlive_an_upgrade
            $(, $module::$name)*
        );
    };
    (@each $mounter:literal $(, $module:ident::$name:ident)*) => {$(
        #[test]
        fn $name() {
            $crate::node::$module::$name(&$crate::support::Lab::on($crate::support::Cluster::main(), $mounter));
        }
    )*};
}

pub(crate) use scenarios;
