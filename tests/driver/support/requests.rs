//! Builders for CSI requests, and helpers that send the requests to a driver.

use std::collections::BTreeMap;
use std::path::Path;

use super::csi::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
use super::csi::*;
use super::{Answer, Driver, Mode, Spot};

pub fn strings(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn capability(mode: Mode, access_type: AccessType) -> VolumeCapability {
    VolumeCapability { access_mode: Some(AccessMode { mode: mode.into() }), access_type: Some(access_type) }
}

pub fn mounted(mode: Mode, fs_type: &str, flags: &[&str]) -> VolumeCapability {
    let mount_flags = flags.iter().map(ToString::to_string).collect();
    capability(mode, AccessType::Mount(MountVolume { fs_type: fs_type.to_owned(), mount_flags, ..Default::default() }))
}

pub fn filesystem(fs_type: &str) -> VolumeCapability {
    mounted(Mode::SingleNodeMultiWriter, fs_type, &[])
}

pub fn block(mode: Mode) -> VolumeCapability {
    capability(mode, AccessType::Block(BlockVolume {}))
}

pub fn range(required_bytes: i64, limit_bytes: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes, limit_bytes })
}

pub fn text(path: &Path) -> String {
    path.to_str().unwrap().to_owned()
}

/// Returns the image name that is part of a volume ID. Any other string is returned as it is.
pub fn image_of(id: &str) -> &str {
    id.splitn(4, ':').last().unwrap()
}

pub fn publish_request(
    id: &str,
    spot: &Spot,
    capability: &VolumeCapability,
    readonly: bool,
) -> NodePublishVolumeRequest {
    NodePublishVolumeRequest {
        volume_id: id.to_owned(),
        staging_target_path: text(&spot.staging),
        target_path: text(&spot.target),
        volume_capability: Some(capability.clone()),
        readonly,
        ..Default::default()
    }
}

pub fn stage_request(id: &str, spot: &Spot, capability: &VolumeCapability) -> NodeStageVolumeRequest {
    NodeStageVolumeRequest {
        volume_id: id.to_owned(),
        staging_target_path: text(&spot.staging),
        volume_capability: Some(capability.clone()),
        ..Default::default()
    }
}

impl Driver {
    pub fn create(&self, request: CreateVolumeRequest) -> Answer<Volume> {
        self.call(request).map(|response| response.volume.unwrap())
    }

    #[track_caller]
    pub fn new_volume(&self, request: CreateVolumeRequest) -> String {
        self.create(request).unwrap().volume_id
    }

    pub fn delete(&self, id: &str) -> Answer<()> {
        self.call(DeleteVolumeRequest { volume_id: id.to_owned(), ..Default::default() }).map(drop)
    }

    pub fn expand(&self, id: &str, size: i64) -> Answer<i64> {
        let request = ControllerExpandVolumeRequest {
            volume_id: id.to_owned(),
            capacity_range: range(size, 0),
            ..Default::default()
        };
        self.call(request).map(|response| response.capacity_bytes)
    }

    /// Calls ControllerPublishVolume, and returns the publish context.
    pub fn attach(&self, id: &str, node: &str, capability: &VolumeCapability) -> Answer<BTreeMap<String, String>> {
        let request = ControllerPublishVolumeRequest {
            volume_id: id.to_owned(),
            node_id: node.to_owned(),
            volume_capability: Some(capability.clone()),
            ..Default::default()
        };
        self.call(request).map(|response| response.publish_context)
    }

    /// Calls ControllerUnpublishVolume.
    pub fn detach(&self, id: &str, node: &str) -> Answer<()> {
        self.call(ControllerUnpublishVolumeRequest {
            volume_id: id.to_owned(),
            node_id: node.to_owned(),
            ..Default::default()
        })
        .map(drop)
    }

    pub fn stage(&self, id: &str, spot: &Spot, capability: &VolumeCapability) -> Answer<()> {
        self.call(stage_request(id, spot, capability)).map(drop)
    }

    pub fn publish(&self, id: &str, spot: &Spot, capability: &VolumeCapability, readonly: bool) -> Answer<()> {
        self.call(publish_request(id, spot, capability, readonly)).map(drop)
    }

    pub fn unpublish(&self, id: &str, spot: &Spot) -> Answer<()> {
        self.call(NodeUnpublishVolumeRequest { volume_id: id.to_owned(), target_path: text(&spot.target) }).map(drop)
    }

    pub fn unstage(&self, id: &str, spot: &Spot) -> Answer<()> {
        self.call(NodeUnstageVolumeRequest { volume_id: id.to_owned(), staging_target_path: text(&spot.staging) })
            .map(drop)
    }

    pub fn node_expand(&self, id: &str, path: &Path, size: i64) -> Answer<i64> {
        let request = NodeExpandVolumeRequest {
            volume_id: id.to_owned(),
            volume_path: text(path),
            capacity_range: range(size, 0),
            ..Default::default()
        };
        self.call(request).map(|response| response.capacity_bytes)
    }

    pub fn stats(&self, id: &str, path: &Path) -> Answer<NodeGetVolumeStatsResponse> {
        self.call(NodeGetVolumeStatsRequest { volume_id: id.to_owned(), volume_path: text(path), ..Default::default() })
    }

    #[track_caller]
    pub fn total_bytes(&self, id: &str, spot: &Spot) -> i64 {
        self.stats(id, &spot.target).unwrap().usage[0].total
    }

    /// Returns the message of the volume condition from NodeGetVolumeStats, or `None` if the condition is normal.
    #[track_caller]
    pub fn abnormal_condition(&self, id: &str, spot: &Spot) -> Option<String> {
        let condition = self.stats(id, &spot.target).unwrap().volume_condition.unwrap();
        condition.abnormal.then_some(condition.message)
    }

    /// Stages and publishes the volume.
    #[track_caller]
    pub fn bring_up(&self, id: &str, spot: &Spot, capability: &VolumeCapability) {
        self.stage(id, spot, capability).unwrap();
        self.publish(id, spot, capability, false).unwrap();
    }

    /// Unpublishes and unstages the volume, and checks that nothing is left at its paths.
    #[track_caller]
    pub fn take_down(&self, id: &str, spot: &Spot) {
        self.unpublish(id, spot).unwrap();
        self.unstage(id, spot).unwrap();
        spot.assert_clear();
    }
}
