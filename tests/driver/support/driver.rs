//! A driver process and a blocking client for it.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};

use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_client::HealthClient};

use super::csi::controller_client::ControllerClient;
use super::csi::group_controller_client::GroupControllerClient;
use super::csi::identity_client::IdentityClient;
use super::csi::node_client::NodeClient;
use super::csi::snapshot_metadata_client::SnapshotMetadataClient;
use super::csi::*;
use super::{Answer, eventually};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Driver {
    child: Mutex<Child>,
    channel: Channel,
    addons: Channel,
    pub socket: PathBuf,
    log: PathBuf,
    pub deadline: Duration,
}

/// A gRPC request that the driver serves. The type of the request selects the method to call.
pub trait Call: Sized {
    type Response;
    const IS_ADDON: bool = false;

    fn send(channel: Channel, request: tonic::Request<Self>) -> impl Future<Output = Answer<Self::Response>>;
}

macro_rules! calls {
    (is_addon = $is_addon:literal; $($client:ident.$method:ident($request:ty) -> $response:ty;)*) => {$(
        impl Call for $request {
            type Response = $response;
            const IS_ADDON: bool = $is_addon;

            async fn send(channel: Channel, request: tonic::Request<Self>) -> Answer<$response> {
                $client::new(channel).$method(request).await.map(tonic::Response::into_inner)
            }
        }
    )*};
}

pub(super) use calls;

calls! {
    is_addon = false;
    IdentityClient.get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse;
    HealthClient.check(HealthCheckRequest) -> HealthCheckResponse;
    IdentityClient.probe(ProbeRequest) -> ProbeResponse;
    ControllerClient.controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
    ControllerClient.create_volume(CreateVolumeRequest) -> CreateVolumeResponse;
    ControllerClient.delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse;
    ControllerClient.controller_expand_volume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
    ControllerClient.controller_publish_volume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
    ControllerClient.controller_unpublish_volume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse;
    ControllerClient.validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
    ControllerClient.controller_get_volume(ControllerGetVolumeRequest) -> ControllerGetVolumeResponse;
    ControllerClient.controller_modify_volume(ControllerModifyVolumeRequest) -> ControllerModifyVolumeResponse;
    ControllerClient.list_volumes(ListVolumesRequest) -> ListVolumesResponse;
    ControllerClient.get_capacity(GetCapacityRequest) -> GetCapacityResponse;
    ControllerClient.create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
    ControllerClient.delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
    ControllerClient.get_snapshot(GetSnapshotRequest) -> GetSnapshotResponse;
    ControllerClient.list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
    GroupControllerClient.create_volume_group_snapshot(CreateVolumeGroupSnapshotRequest) -> CreateVolumeGroupSnapshotResponse;
    GroupControllerClient.delete_volume_group_snapshot(DeleteVolumeGroupSnapshotRequest) -> DeleteVolumeGroupSnapshotResponse;
    GroupControllerClient.get_volume_group_snapshot(GetVolumeGroupSnapshotRequest) -> GetVolumeGroupSnapshotResponse;
    ControllerClient.controller_get_volume_health(ControllerGetVolumeHealthRequest) -> ControllerGetVolumeHealthResponse;
    ControllerClient.controller_list_volume_health(ControllerListVolumeHealthRequest) -> ControllerListVolumeHealthResponse;
    NodeClient.node_get_capabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
    NodeClient.node_get_volume_health(NodeGetVolumeHealthRequest) -> NodeGetVolumeHealthResponse;
    NodeClient.node_get_storage_health(NodeGetStorageHealthRequest) -> NodeGetStorageHealthResponse;
    NodeClient.node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse;
    NodeClient.node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
    NodeClient.node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
    NodeClient.node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
    NodeClient.node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
    NodeClient.node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
    NodeClient.node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
}

/// Implements [`Call`] for streaming methods. The response has an entry for each message, with the volume's size and
/// the message's extents.
macro_rules! streams {
    ($($method:ident($request:ty);)*) => {$(
        impl Call for $request {
            type Response = Vec<(i64, Vec<BlockMetadata>)>;

            async fn send(channel: Channel, request: tonic::Request<Self>) -> Answer<Self::Response> {
                let (mut stream, mut messages) = (SnapshotMetadataClient::new(channel).$method(request).await?.into_inner(), Vec::new());
                while let Some(message) = stream.message().await? {
                    messages.push((message.volume_capacity_bytes, message.block_metadata));
                }
                Ok(messages)
            }
        }
    )*};
}

streams! {
    get_metadata_allocated(GetMetadataAllocatedRequest);
    get_metadata_delta(GetMetadataDeltaRequest);
}

impl Driver {
    pub fn command() -> Command {
        Command::new(std::env::var_os("RBD_CSI").unwrap_or(env!("CARGO_BIN_EXE_rbd-csi").into()))
    }

    pub fn start(dir: &Path, mut command: Command) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("driver-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let (socket, log) = (dir.join(format!("{name}.sock")), dir.join(format!("{name}.log")));
        let address = format!("unix://{}", socket.display());
        let addons = format!("{address}.addons");
        command.arg(format!("--csi-addons-endpoint={addons}"));
        command.env("RBD_CSI_TRACE", log.with_extension("trace"));
        let addons = RUNTIME.block_on(async { Endpoint::from_shared(addons).unwrap().connect_lazy() });
        let mut child =
            command.arg(format!("--endpoint={address}")).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let (endpoint, mut channel) = (Endpoint::from_shared(address).unwrap(), None);
        eventually("the driver listens", || {
            assert!(child.try_wait().unwrap().is_none(), "the driver ended: {}", fs::read_to_string(&log).unwrap());
            channel = RUNTIME.block_on(endpoint.connect()).ok();
            channel.is_some()
        });
        Self {
            child: Mutex::new(child),
            channel: channel.unwrap(),
            addons,
            socket,
            log,
            deadline: Duration::from_secs(150),
        }
    }

    pub fn call<C: Call>(&self, message: C) -> Answer<C::Response> {
        self.call_within(self.deadline, message)
    }

    pub fn call_within<C: Call>(&self, deadline: Duration, message: C) -> Answer<C::Response> {
        let mut request = tonic::Request::new(message);
        request.set_timeout(deadline);
        RUNTIME.block_on(C::send(if C::IS_ADDON { &self.addons } else { &self.channel }.clone(), request))
    }

    /// Sends a request with no deadline, as Nomad does when it calls a node plugin.
    pub fn call_without_deadline<C: Call>(&self, message: C) -> Answer<C::Response> {
        RUNTIME.block_on(C::send(self.channel.clone(), tonic::Request::new(message)))
    }

    /// Sends a request and cancels it if no answer has come within `after`, as a caller that is shut down does.
    pub fn call_and_leave<C: Call>(&self, after: Duration, message: C) {
        RUNTIME.block_on(async {
            drop(tokio::time::timeout(after, C::send(self.channel.clone(), tonic::Request::new(message))).await)
        });
    }

    /// Returns a number from `/proc/PID/status` of the driver, such as `Threads` or `VmHWM`.
    pub fn process_status(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.lock().unwrap().id())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Counts the driver's threads whose name starts with one of the prefixes in `starts`.
    pub fn threads_named(&self, starts: &[&str]) -> usize {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.child.lock().unwrap().id())).unwrap();
        let names = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        names.filter(|name| starts.iter().any(|start| name.starts_with(start))).count()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Returns how often the driver has reached the named fail point.
    pub fn times_at(&self, point: &str) -> usize {
        fs::read_to_string(self.log.with_extension("trace"))
            .unwrap_or_default()
            .lines()
            .filter(|line| *line == point)
            .count()
    }

    #[track_caller]
    pub fn await_point(&self, point: &str) {
        eventually(&format!("the driver reaches {point}"), || self.times_at(point) > 0);
    }

    /// Resumes the thread that is waiting at the fail point named by `RBD_CSI_HOLD_AT`.
    pub fn release_held_thread(&self) {
        fs::write(self.log.with_extension("trace.release"), "").unwrap();
    }

    /// Runs `call`, and kills the driver just after it has reached the fail point. The driver therefore dies during the
    /// step that follows the fail point.
    pub fn kill_at(&self, point: &str, call: impl FnOnce(&Self) + Send) {
        std::thread::scope(|scope| {
            let running = scope.spawn(|| call(self));
            while self.times_at(point) == 0 && !running.is_finished() {
                std::thread::sleep(Duration::from_millis(1));
            }
            self.stop(Signal::KILL);
        });
        assert!(self.times_at(point) > 0, "the call never came to {point}");
    }

    /// Stops the driver, and returns whether a fail point had already killed it. This explains why a call has failed.
    pub fn has_killed_itself(&self) -> bool {
        self.stop(Signal::TERM).signal() == Some(libc::SIGKILL)
    }

    /// Sends a signal to the driver without waiting for it to exit, for example to pause or resume it.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child.lock().unwrap()), signal).unwrap();
    }

    pub fn is_paused(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.lock().unwrap().id()));
        status.unwrap().contains("State:\tT")
    }

    /// Resumes a paused driver, and waits until the driver has finished its running work and has exited.
    pub fn wake_and_finish(&self) {
        self.signal(Signal::CONT);
        assert!(self.stop(Signal::TERM).success());
    }

    pub fn stop(&self, signal: Signal) -> ExitStatus {
        let mut child = self.child.lock().unwrap();
        if child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&child), signal).unwrap();
        }
        child.wait().unwrap()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop(Signal::KILL);
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            println!("end of {}:\n{}", self.log.display(), lines[lines.len().saturating_sub(25)..].join("\n"));
            return;
        }
        // No caller would notice these bugs in a background job, or in a call that is retried.
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        for bug in ["panicked at", "breaks the lock order", "the driver has refused to"] {
            if let Some(start) = log.find(bug) {
                panic!("the driver's log shows a bug: {}", log[start..].lines().take(3).collect::<Vec<_>>().join("\n"));
            }
        }
    }
}
