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
}

mod nbd {
    crate::node::scenarios!(
        "rbd-nbd",
        snapshots::a_whole_life,
        limits::bite_and_follow_changes,
        filesystems::a_namespace_keeps_its_images_apart
    );
}
