//! The protocol between the benchmark and its agent. Volumes are staged in a guest with another kernel, where the agent
//! times the node plugins.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::contender::{NodeAccess, Volume};
use crate::process::Usage;
use crate::timing::Timing;

const BOOT: Duration = Duration::from_secs(300);

#[derive(Deserialize, Serialize)]
pub struct Order {
    pub node: NodeAccess,
    pub volumes: Vec<Volume>,
    pub task: Task,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Task {
    /// Stages and unstages the volumes one after another.
    StageEach,
    /// Stages all volumes at the same time, and then unstages them all.
    StageAll,
    /// Stages and unstages one volume, and times only the staging.
    Mount,
    /// Times the staging of one volume up to the end of the filesystem's lazy initialisation.
    Initialise,
    /// Runs fio this many times on one volume, and times only fio.
    Fio(usize),
}

pub type Outcome = (Timing, Option<Usage>);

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

    pub fn carry_out(&self, order: &Order) -> Result<Outcome> {
        send(&self.0, order)?;
        let reply: std::result::Result<Outcome, String> = receive(&self.0)?.ok_or("the agent has hung up")?;
        Ok(reply?)
    }
}

pub fn send(mut stream: &TcpStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Reads one message, or returns `None` if the connection is closed. The two sides take turns to send, so the buffer
/// never reads past one message.
pub fn receive<T: DeserializeOwned>(stream: &TcpStream) -> Result<Option<T>> {
    let line = BufReader::new(stream).lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}
