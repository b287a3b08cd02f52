mod blocks;
mod chains;
mod config;
mod controller;
mod deletion;
mod formatting;
mod groups;
mod ids;
mod listing;
mod monitoring;
mod mounts;
mod outages;
mod process;
mod recovery;
mod sanity;
mod snapshots;
mod takeover;
mod takeover_edges;
mod topology;

mod fuse {
    crate::node::scenarios!(all "rbd-fuse", limits::bite_and_follow_changes);
}
