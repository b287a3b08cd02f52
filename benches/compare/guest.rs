//! Staging happens on another kernel. An agent there takes orders, and times them beside the node plugins.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::contender::{NodeAccess, Volume, new_name};
use crate::csi::Connection;
use crate::flags::Endpoint;
use crate::process::{Process, Usage, Watch};
use crate::timing::{Timing, call_each};

const BOOT: Duration = Duration::from_secs(300);

#[derive(Deserialize, Serialize)]
pub struct Order {
    pub node: NodeAccess,
    pub volumes: Vec<Volume>,
    /// All are staged together, and then all unstaged. Otherwise each is, in turn.
    pub at_once: bool,
}

type Outcome = (Timing, Option<Usage>);

pub struct Guest(TcpStream);

impl Guest {
    pub fn wait_for(address: SocketAddr) -> Result<Self> {
        let start = Instant::now();
        loop {
            match TcpStream::connect_timeout(&address, Duration::from_secs(2)) {
                Ok(stream) => return Ok(Self(stream)),
                Err(error) if start.elapsed() > BOOT => return Err(format!("the agent at {address}: {error}").into()),
                Err(_) => sleep(Duration::from_millis(500)),
            }
        }
    }

    pub fn stage_and_unstage(&self, order: &Order) -> Result<Outcome> {
        send(&self.0, order)?;
        let reply: std::result::Result<Outcome, String> = receive(&self.0)?.ok_or("the agent has hung up")?;
        Ok(reply?)
    }
}

/// Serves one benchmark, until that hangs up.
pub fn serve(address: SocketAddr, endpoints: &[Endpoint]) -> Result<()> {
    let mut plugins = BTreeMap::new();
    for endpoint in endpoints {
        plugins.insert(&endpoint.name, (Connection::open(&endpoint.address)?, endpoint.pid.map(Process)));
    }
    let (stream, _) = TcpListener::bind(address)?.accept()?;
    while let Some(order) = receive::<Order>(&stream)? {
        let outcome = match plugins.get(&order.node.endpoint) {
            Some((plugin, process)) => carry_out(&order, plugin, *process).map_err(|error| error.to_string()),
            None => Err(format!("the agent has no endpoint {}", order.node.endpoint)),
        };
        send(&stream, &outcome)?;
    }
    Ok(())
}

fn carry_out(order: &Order, plugin: &Connection, process: Option<Process>) -> Result<Outcome> {
    let stagings: Vec<(&Volume, PathBuf)> =
        order.volumes.iter().map(|volume| (volume, std::env::temp_dir().join(new_name("staging")))).collect();
    stagings.iter().try_for_each(|(_, path)| fs::create_dir(path))?;
    let stage = |(volume, path): &(&Volume, PathBuf)| plugin.stage(volume, path, &order.node.secrets);
    let unstage = |(volume, path): &(&Volume, PathBuf)| plugin.unstage(volume, path);

    let watch = process.map(Process::watch).transpose()?;
    let timing = if order.at_once {
        let (start, mut timing) = (Instant::now(), Timing::default());
        let staged = call_each(&stagings, stagings.len(), stage);
        let unstaged = call_each(&stagings, stagings.len(), unstage);
        for ((staged, stage_ms), (unstaged, unstage_ms)) in staged.into_iter().zip(unstaged) {
            timing.latencies_ms.push(stage_ms + unstage_ms);
            timing.failures.extend(staged.and(unstaged).err().map(|error| error.to_string()));
        }
        Timing { seconds: start.elapsed().as_secs_f64(), ..timing }
    } else {
        Timing::of(&stagings, 1, |staging| stage(staging).and_then(|()| unstage(staging)))?
    };
    Ok((timing, watch.map(Watch::usage).transpose()?))
}

fn send(mut stream: &TcpStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// The two sides speak in turn, so the buffer never takes in more than one message.
fn receive<T: DeserializeOwned>(stream: &TcpStream) -> Result<Option<T>> {
    let line = BufReader::new(stream).lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}
