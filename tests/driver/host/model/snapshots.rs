//! Takes and deletes snapshots, and asks for their changed blocks.

use super::checks::assert_same_bytes;
use super::expected::{Snapshot, SnapshotKey, VolumeKey};
use super::run::Run;
use crate::support::csi::{BlockMetadata, DeleteSnapshotRequest, GetMetadataAllocatedRequest, GetMetadataDeltaRequest};
use crate::support::*;

impl Run {
    pub fn snapshot(&mut self, volume: VolumeKey) -> SnapshotKey {
        let name = self.free_snapshot_name();
        self.note(format!("take {name} of {volume:?}"));
        let made = self.send(snapshot_request(&name, &self.model[volume].id)).snapshot.unwrap();
        assert_eq!(made.size_bytes, self.model[volume].size());
        self.model[volume].is_adopted = true;
        let bytes = self.model[volume].bytes.clone();
        let snapshot = Snapshot { id: made.snapshot_id, name, volume, bytes, own_image_in: None, is_adopted: true };
        let key = self.model.add_snapshot(snapshot);
        self.note(format!("{key:?} is {}", self.model[key].id));
        key
    }

    pub fn delete_snapshot(&mut self, key: SnapshotKey) {
        self.note(format!("delete {key:?}"));
        let snapshot_id = self.model.snapshots.remove(&key).unwrap().id;
        self.send(DeleteSnapshotRequest { snapshot_id: snapshot_id.clone(), ..Default::default() });
        self.model.deleted_snapshot_ids.push(snapshot_id);
    }

    pub fn delete_snapshots_of(&mut self, volume: VolumeKey) {
        for snapshot in self.model.snapshots_of(volume) {
            self.delete_snapshot(snapshot);
        }
    }

    /// A backup tool must be able to rebuild a snapshot from nothing, and from an earlier snapshot.
    pub fn scan_changed_blocks(&mut self) {
        let mut pairs = Vec::new();
        for (base, earlier) in &self.model.snapshots {
            let is_plain = !self.model[earlier.volume].class.is_encrypted;
            for target in self.model.snapshots_of(earlier.volume) {
                if is_plain && *base < target {
                    pairs.push((*base, target));
                }
            }
        }
        let (base, target) = self.dice.pick(&pairs).unwrap_or_else(|| {
            let volume = self.volume_where(Default::default(), |model, key| !model[key].class.is_encrypted);
            let base = self.snapshot_on_image_of(volume);
            self.write(volume);
            (base, self.snapshot(volume))
        });
        self.note(format!("scan {target:?}, also against {base:?}"));
        let target_id = self.model[target].id.clone();
        let request = GetMetadataAllocatedRequest { snapshot_id: target_id.clone(), ..Default::default() };
        let allocated = retry(|| self.controllers[0].call(request.clone()));
        assert_rebuilds(&[], &allocated, &self.model[target].bytes);
        let request = GetMetadataDeltaRequest {
            base_snapshot_id: self.model[base].id.clone(),
            target_snapshot_id: target_id,
            ..Default::default()
        };
        let delta = retry(|| self.controllers[1].call(request.clone()));
        assert_rebuilds(&self.model[base].bytes, &delta, &self.model[target].bytes);
        self.model[base].is_adopted = true;
        self.model[target].is_adopted = true;
    }
}

/// Copies the reported extents of `target` over `base`.
#[track_caller]
fn assert_rebuilds(base: &[u8], messages: &[(i64, Vec<BlockMetadata>)], target: &[u8]) {
    let mut rebuilt = base.to_vec();
    rebuilt.resize(target.len(), 0);
    for (size, blocks) in messages {
        assert_eq!(*size as usize, target.len());
        for block in blocks {
            let extent = block.byte_offset as usize..(block.byte_offset + block.size_bytes) as usize;
            rebuilt[extent.clone()].copy_from_slice(&target[extent]);
        }
    }
    assert_same_bytes("the rebuilt snapshot", &rebuilt, target);
}
