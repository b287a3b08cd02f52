mod addons;
mod blocks;
mod chains;
mod commands;
mod config;
mod controller;
mod deletion;
mod emptying;
mod failover;
mod faults;
mod formatting;
mod groups;
mod ids;
mod keys;
mod kill_points;
mod listing;
mod model;
mod monitoring;
mod mounts;
mod one_writer;
mod outages;
mod process;
mod recovery;
mod replication;
mod sanity;
mod shortcuts;
mod snapshots;
mod takeover;
mod takeover_edges;
mod topology;

mod fuse {
    crate::node::scenarios!(all "rbd-fuse", limits::bite_and_follow_changes);
}
