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
    crate::node::scenarios!(all "rbd", snapshots::a_whole_life);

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
        snapshots::a_whole_life,
        limits::bite_and_follow_changes,
        filesystems::a_namespace_keeps_its_images_apart
    );
}
