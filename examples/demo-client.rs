//! Plays the orchestrator for `scripts/demo`. It sends no secrets and no volume context.

use std::error::Error;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use csi::controller_client::ControllerClient;
use csi::node_client::NodeClient;
use csi::volume_capability::{AccessMode, AccessType, MountVolume, access_mode};
use csi::volume_content_source::{SnapshotSource, Type};

mod csi {
    #![allow(dead_code, clippy::all, reason = "generated from proto/")]
    tonic::include_proto!("csi.v1");
}

#[derive(Parser)]
struct Flags {
    /// Such as unix:///tmp/csi.sock
    endpoint: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Create an xfs volume and print its ID
    Create {
        name: String,
        cluster: String,
        pool: String,
        gib: u16,
        /// The snapshot to restore
        snapshot: Option<String>,
    },
    /// Take a snapshot and print its ID
    Snapshot {
        name: String,
        id: String,
    },
    DeleteSnapshot {
        id: String,
    },
    /// Stage and publish
    Mount {
        id: String,
        staging: String,
        target: String,
    },
    /// Unpublish and unstage
    Unmount {
        id: String,
        staging: String,
        target: String,
    },
    /// Expand the image, then the filesystem
    Grow {
        id: String,
        target: String,
        gib: u16,
    },
    Delete {
        id: String,
    },
}

fn capability() -> csi::VolumeCapability {
    csi::VolumeCapability {
        access_mode: Some(AccessMode { mode: access_mode::Mode::SingleNodeWriter.into() }),
        access_type: Some(AccessType::Mount(MountVolume { fs_type: "xfs".to_owned(), ..Default::default() })),
    }
}

fn capacity(gib: u16) -> Option<csi::CapacityRange> {
    Some(csi::CapacityRange { required_bytes: i64::from(gib) << 30, limit_bytes: 0 })
}

async fn run(flags: Flags) -> Result<(), Box<dyn Error>> {
    let channel = tonic::transport::Endpoint::from_shared(flags.endpoint)?.connect().await?;
    let (mut controller, mut node) = (ControllerClient::new(channel.clone()), NodeClient::new(channel));
    match flags.action {
        Action::Snapshot { name, id } => {
            let request = csi::CreateSnapshotRequest { name, source_volume_id: id, ..Default::default() };
            println!(
                "{}",
                controller.create_snapshot(request).await?.into_inner().snapshot.ok_or("no snapshot")?.snapshot_id
            );
        }
        Action::DeleteSnapshot { id } => {
            controller.delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id: id, ..Default::default() }).await?;
        }
        Action::Create { name, cluster, pool, gib, snapshot } => {
            let source = snapshot.map(|snapshot_id| Type::Snapshot(SnapshotSource { snapshot_id }));
            let request = csi::CreateVolumeRequest {
                name,
                volume_content_source: source.map(|source| csi::VolumeContentSource { r#type: Some(source) }),
                capacity_range: capacity(gib),
                volume_capabilities: vec![capability()],
                parameters: [("clusterID".to_owned(), cluster), ("pool".to_owned(), pool)].into(),
                ..Default::default()
            };
            println!("{}", controller.create_volume(request).await?.into_inner().volume.ok_or("no volume")?.volume_id);
        }
        Action::Mount { id, staging, target } => {
            let stage = csi::NodeStageVolumeRequest {
                volume_id: id.clone(),
                staging_target_path: staging.clone(),
                volume_capability: Some(capability()),
                ..Default::default()
            };
            node.node_stage_volume(stage).await?;
            let publish = csi::NodePublishVolumeRequest {
                volume_id: id,
                staging_target_path: staging,
                target_path: target,
                volume_capability: Some(capability()),
                ..Default::default()
            };
            node.node_publish_volume(publish).await?;
        }
        Action::Unmount { id, staging, target } => {
            node.node_unpublish_volume(csi::NodeUnpublishVolumeRequest { volume_id: id.clone(), target_path: target })
                .await?;
            node.node_unstage_volume(csi::NodeUnstageVolumeRequest { volume_id: id, staging_target_path: staging })
                .await?;
        }
        Action::Grow { id, target, gib } => {
            let capacity_range = capacity(gib);
            let image =
                csi::ControllerExpandVolumeRequest { volume_id: id.clone(), capacity_range, ..Default::default() };
            controller.controller_expand_volume(image).await?;
            let filesystem = csi::NodeExpandVolumeRequest {
                volume_id: id,
                volume_path: target,
                capacity_range,
                ..Default::default()
            };
            node.node_expand_volume(filesystem).await?;
        }
        Action::Delete { id } => {
            controller.delete_volume(csi::DeleteVolumeRequest { volume_id: id, ..Default::default() }).await?;
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Flags::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
