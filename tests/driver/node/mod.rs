//! Scenarios that every mounter must pass.

pub mod block;
pub mod filesystems;
pub mod guards;
pub mod limits;
pub mod snapshots;

/// Makes a test of each scenario that all mounters run, and of those that are listed.
macro_rules! scenarios {
    ($mounter:literal $(, $module:ident::$name:ident)* $(,)?) => {
        $crate::node::scenarios!(@each $mounter,
            block::is_written_grown_and_read_back,
            block::is_shared_between_nodes,
            filesystems::ext4_keeps_files,
            filesystems::xfs_grows_with_only_its_id,
            filesystems::readers_share_a_volume_and_keep_it_from_deletion,
            guards::a_second_writer_is_refused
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
