//! The queue through which an operation asks for cleanup that is to run after its reply.
//!
//! A request only makes the work start sooner. The work itself is recorded in Ceph, where every controller's periodic
//! scan finds it. So a request may be lost, and the queue of a command, which nobody serves, drops every request.

use std::sync::OnceLock;

use crate::ceph::{ImageId, Pool};
use crate::id::ImageName;
use crate::session::Session;
use crate::store::PoolLocation;

/// The cleanup that an operation can request in one pool.
pub enum CleanupRequest {
    /// Scan the pool periodically, starting now if the pool is new to this process.
    WatchPool,
    /// Scan the pool's trash now, for images that another process has left there.
    ScanTrash,
    /// Scan the pool now for tombstones, orphans of moves, and keys that the KMS has refused to remove.
    ScanOrphans,
    /// Purge an image that is in the trash, now or as soon as that is possible.
    Purge(ImageId),
    /// Flatten an image that is in the pool's flatten queue.
    Flatten(ImageId),
    /// Free whatever no snapshot of the tombstone needs.
    CleanTombstone(ImageName),
    /// Discard the target image of a deleted volume's unfinished move. That image may be in any pool or cluster.
    CleanMoveTarget(PoolLocation, ImageName),
}

/// The scheduler in `background/` implements this trait, so that operations need not import the layer above them.
pub trait CleanupServer: Send + Sync {
    /// Schedules the work with the session's credentials. It must not wait for Ceph.
    fn accept(&self, session: &Session, pool: &Pool, request: CleanupRequest);
}

#[derive(Default)]
pub struct CleanupQueue {
    server: OnceLock<Box<dyn CleanupServer>>,
}

impl CleanupQueue {
    /// Sends all later requests to `server`. A queue keeps the first server that it is given.
    pub fn serve_with(&self, server: impl CleanupServer + 'static) {
        self.server.get_or_init(|| Box::new(server));
    }

    pub fn request(&self, session: &Session, pool: &Pool, request: CleanupRequest) {
        if let Some(server) = self.server.get() {
            server.accept(session, pool, request);
        }
    }
}
