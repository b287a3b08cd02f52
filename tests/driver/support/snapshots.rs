//! Helpers for snapshots, clones and I/O limits.

use super::csi::volume_content_source::{SnapshotSource, Type, VolumeSource};
use super::csi::*;
use super::{Answer, Driver, Lab, strings};

pub fn snapshot_request(name: &str, volume: &str) -> CreateSnapshotRequest {
    CreateSnapshotRequest { name: name.to_owned(), source_volume_id: volume.to_owned(), ..Default::default() }
}

impl Lab {
    /// Returns a request that restores or clones `source`, which is the ID of a snapshot or of a volume.
    pub fn copy_request(&self, name: &str, size: i64, source: &str) -> CreateVolumeRequest {
        let source = if source.starts_with('s') {
            Type::Snapshot(SnapshotSource { snapshot_id: source.to_owned() })
        } else {
            Type::Volume(VolumeSource { volume_id: source.to_owned() })
        };
        CreateVolumeRequest {
            volume_content_source: Some(VolumeContentSource { r#type: Some(source) }),
            ..self.request(name, size, &[])
        }
    }
}

impl Driver {
    pub fn snapshot(&self, name: &str, volume: &str) -> Answer<String> {
        self.call(snapshot_request(name, volume)).map(|response| response.snapshot.unwrap().snapshot_id)
    }

    pub fn get_snapshot(&self, id: &str) -> Answer<Snapshot> {
        self.call(GetSnapshotRequest { snapshot_id: id.to_owned(), ..Default::default() })
            .map(|response| response.snapshot.unwrap())
    }

    pub fn delete_snapshot(&self, id: &str) -> Answer<()> {
        self.call(DeleteSnapshotRequest { snapshot_id: id.to_owned(), ..Default::default() }).map(drop)
    }

    pub fn group_snapshot(&self, name: &str, volumes: &[String]) -> Answer<VolumeGroupSnapshot> {
        let request = CreateVolumeGroupSnapshotRequest {
            name: name.to_owned(),
            source_volume_ids: volumes.to_vec(),
            ..Default::default()
        };
        self.call(request).map(|response| response.group_snapshot.unwrap())
    }

    pub fn delete_group_snapshot(&self, group: &VolumeGroupSnapshot) -> Answer<()> {
        let snapshot_ids = group.snapshots.iter().map(|member| member.snapshot_id.clone()).collect();
        self.call(DeleteVolumeGroupSnapshotRequest {
            group_snapshot_id: group.group_snapshot_id.clone(),
            snapshot_ids,
            ..Default::default()
        })
        .map(drop)
    }

    pub fn modify(&self, id: &str, pairs: &[(&str, &str)]) -> Answer<()> {
        self.call(ControllerModifyVolumeRequest {
            volume_id: id.to_owned(),
            mutable_parameters: strings(pairs),
            ..Default::default()
        })
        .map(drop)
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> controller_get_volume_response::VolumeStatus {
        self.call(ControllerGetVolumeRequest { volume_id: id.to_owned() }).unwrap().status.unwrap()
    }
}

pub fn member_of<'a>(group: &'a VolumeGroupSnapshot, volume: &str) -> &'a str {
    &group.snapshots.iter().find(|member| member.source_volume_id == volume).unwrap().snapshot_id
}
