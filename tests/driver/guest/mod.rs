mod chains;
mod encryption;
mod fencing;
mod kernel_client;
mod nbd_daemon;
mod selinux;
mod takeover;

mod krbd {
    crate::node::scenarios!(all "rbd");
}

mod nbd {
    crate::node::scenarios!(
        "rbd-nbd",
        limits::bite_and_follow_changes,
        filesystems::a_namespace_keeps_its_images_apart
    );
}
