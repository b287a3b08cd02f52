//! The images of a pool that wait to be flattened. The queue is stored in Ceph, so any process can work through it.

use crate::ceph::{CephError, ImageId, Pool};

const PREFIX: &str = "rbd-csi.flatten.";

pub fn add(pool: &Pool, image: &ImageId) -> Result<(), CephError> {
    pool.enqueue(PREFIX, image.as_str(), "queue a flatten")
}

pub fn list(pool: &Pool) -> Result<Vec<ImageId>, CephError> {
    let queued = pool.queued(PREFIX, "list the queued flattens")?;
    Ok(queued.iter().map(|id| ImageId::new(id)).collect())
}

pub fn remove(pool: &Pool, image: &ImageId) -> Result<(), CephError> {
    pool.unqueue(PREFIX, image.as_str(), "unqueue a flatten")
}
