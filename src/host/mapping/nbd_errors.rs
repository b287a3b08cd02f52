//! Answers every request of an nbd device with an I/O error, when its rbd-nbd daemon must never be restarted.
//!
//! Without an answer the workload would wait in the kernel, where it cannot be killed, and the volume would never be
//! unstaged. A disconnect would also end the wait, but would free the device's number while pods still have its device
//! node.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

const REQUEST_BYTES: usize = 28;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const REPLY_MAGIC: u32 = 0x6744_6698;
const IO_ERROR: u32 = 5;

/// Starts the thread that answers requests, and returns the socket to give to the kernel. The thread ends when that
/// socket is closed.
pub fn start() -> io::Result<UnixStream> {
    let (for_kernel, own) = UnixStream::pair()?;
    thread::Builder::new().name("nbd errors".to_owned()).spawn(move || answer_with_errors(&own))?;
    Ok(for_kernel)
}

fn answer_with_errors(mut socket: &UnixStream) -> io::Result<()> {
    loop {
        // The fields of a request are magic, flags, command, cookie, offset and length.
        let mut request = [0; REQUEST_BYTES];
        socket.read_exact(&mut request)?;
        let command = u16::from_be_bytes([request[6], request[7]]);
        let length = u32::from_be_bytes([request[24], request[25], request[26], request[27]]);
        match command {
            DISCONNECT => return Ok(()),
            WRITE => {
                // The data follows the request, and must be read and discarded.
                io::copy(&mut Read::take(socket, length.into()), &mut io::sink())?;
            }
            _ => {}
        }
        socket.write_all(&[&REPLY_MAGIC.to_be_bytes()[..], &IO_ERROR.to_be_bytes(), &request[8..16]].concat())?;
    }
}
