//! A blocking client that sends what Kubernetes' sidecars and the kubelet would.

use std::path::Path;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use proto::controller_client::ControllerClient;
use proto::node_client::NodeClient;
use proto::snapshot_metadata_client::SnapshotMetadataClient;
use proto::volume_capability::{AccessMode, AccessType, MountVolume, access_mode};
use proto::volume_content_source::{SnapshotSource, Type, VolumeSource};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;

use crate::Result;
use crate::contender::{Features, Provisioner, Source, Strings, VOLUME_BYTES, Volume, new_name};

mod proto {
    #![allow(dead_code, clippy::all, reason = "generated from proto/")]
    tonic::include_proto!("csi.v1");
}

const START_UP: Duration = Duration::from_secs(120);
const DEADLINE: Duration = Duration::from_secs(600);
const PAGE_ENTRIES: i32 = 500;

pub struct Connection(Channel);

pub struct Controller {
    pub connection: Connection,
    pub cluster_id: String,
    pub pool: String,
    pub features: Features,
    pub secrets: Strings,
}

fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());
    Ok(RUNTIME.as_ref()?)
}

fn answer<T>(call: impl Future<Output = tonic::Result<tonic::Response<T>>>) -> Result<T> {
    let response = runtime()?.block_on(call).map_err(|status| format!("{:?}: {}", status.code(), status.message()))?;
    Ok(response.into_inner())
}

fn strings<const N: usize>(pairs: [(&str, &str); N]) -> Strings {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn ext4() -> proto::VolumeCapability {
    proto::VolumeCapability {
        access_mode: Some(AccessMode { mode: access_mode::Mode::SingleNodeWriter.into() }),
        access_type: Some(AccessType::Mount(MountVolume { fs_type: "ext4".to_owned(), ..Default::default() })),
    }
}

impl Connection {
    /// Connects to the driver, and waits for it if it is still starting.
    pub fn open(address: &str) -> Result<Self> {
        let endpoint = tonic::transport::Endpoint::from_shared(address.to_owned())?.timeout(DEADLINE);
        let start = Instant::now();
        loop {
            match runtime()?.block_on(endpoint.connect()) {
                Ok(channel) => return Ok(Self(channel)),
                Err(error) if start.elapsed() > START_UP => return Err(format!("{address}: {error}").into()),
                Err(_) => sleep(Duration::from_millis(100)),
            }
        }
    }

    pub fn stage(&self, volume: &Volume, path: &Path, secrets: &Strings) -> Result<()> {
        let request = proto::NodeStageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: path.display().to_string(),
            volume_capability: Some(ext4()),
            secrets: secrets.clone(),
            volume_context: volume.context.clone(),
            ..Default::default()
        };
        answer(NodeClient::new(self.0.clone()).node_stage_volume(request)).map(drop)
    }

    pub fn unstage(&self, volume: &Volume, path: &Path) -> Result<()> {
        let request = proto::NodeUnstageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: path.display().to_string(),
        };
        answer(NodeClient::new(self.0.clone()).node_unstage_volume(request)).map(drop)
    }
}

impl Controller {
    fn client(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.connection.0.clone())
    }
}

impl Provisioner for Controller {
    fn create(&self, source: Source<'_>) -> Result<Volume> {
        let name = new_name("pvc");
        let (bytes, more) =
            if let Source::Shaped(bytes, more) = source { (bytes, more) } else { (VOLUME_BYTES, &[][..]) };
        let source = match source {
            Source::Blank | Source::Shaped(..) => None,
            Source::Snapshot(id) => Some(Type::Snapshot(SnapshotSource { snapshot_id: id.to_owned() })),
            Source::Volume(volume) => Some(Type::Volume(VolumeSource { volume_id: volume.id.clone() })),
        };
        let mut request = proto::CreateVolumeRequest {
            parameters: strings([
                ("clusterID", &self.cluster_id),
                ("pool", &self.pool),
                ("imageFeatures", self.features.names()),
                ("csi.storage.k8s.io/pvc/name", &name),
                ("csi.storage.k8s.io/pvc/namespace", "bench"),
                ("csi.storage.k8s.io/pv/name", &name),
            ]),
            name,
            capacity_range: Some(proto::CapacityRange { required_bytes: bytes.try_into()?, limit_bytes: 0 }),
            volume_capabilities: vec![ext4()],
            secrets: self.secrets.clone(),
            volume_content_source: source.map(|source| proto::VolumeContentSource { r#type: Some(source) }),
            ..Default::default()
        };
        request.parameters.extend(more.iter().map(|(key, value)| (key.to_string(), value.to_string())));
        let volume = answer(self.client().create_volume(request))?.volume.ok_or("the reply has no volume")?;
        Ok(Volume { id: volume.volume_id, context: volume.volume_context })
    }

    fn snapshot(&self, volume: &Volume) -> Result<String> {
        let name = new_name("snapshot");
        let request = proto::CreateSnapshotRequest {
            parameters: strings([
                ("clusterID", &self.cluster_id),
                ("csi.storage.k8s.io/volumesnapshot/name", &name),
                ("csi.storage.k8s.io/volumesnapshot/namespace", "bench"),
                ("csi.storage.k8s.io/volumesnapshotcontent/name", &name),
            ]),
            name,
            source_volume_id: volume.id.clone(),
            secrets: self.secrets.clone(),
        };
        let snapshot = answer(self.client().create_snapshot(request))?.snapshot;
        Ok(snapshot.filter(|snapshot| snapshot.ready_to_use).ok_or("the snapshot is not ready")?.snapshot_id)
    }

    fn delete(&self, volume: &Volume) -> Result<()> {
        let request = proto::DeleteVolumeRequest { volume_id: volume.id.clone(), secrets: self.secrets.clone() };
        answer(self.client().delete_volume(request)).map(drop)
    }

    fn changed_bytes(&self, base: &str, target: &str) -> Result<u64> {
        let request = proto::GetMetadataDeltaRequest {
            base_snapshot_id: base.to_owned(),
            target_snapshot_id: target.to_owned(),
            secrets: self.secrets.clone(),
            ..Default::default()
        };
        let mut stream = answer(SnapshotMetadataClient::new(self.connection.0.clone()).get_metadata_delta(request))?;
        let mut bytes = 0;
        while let Some(message) = runtime()?.block_on(stream.message())? {
            bytes += message.block_metadata.iter().map(|block| block.size_bytes).sum::<i64>();
        }
        Ok(bytes.try_into()?)
    }

    fn list(&self) -> Result<usize> {
        let (mut volumes, mut starting_token) = (0, String::new());
        loop {
            let request = proto::ListVolumesRequest { max_entries: PAGE_ENTRIES, starting_token };
            let page = answer(self.client().list_volumes(request))?;
            volumes += page.entries.len();
            if page.next_token.is_empty() {
                return Ok(volumes);
            }
            starting_token = page.next_token;
        }
    }
}
