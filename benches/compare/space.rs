//! Finds out when the space of deleted volumes is free. This asks Ceph, and does not rely on the contender's answer.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::Result;
use crate::librbd::Pool;
use crate::meter::Meter;

const POLL: Duration = Duration::from_millis(10);
const TIMEOUT: Duration = Duration::from_secs(180);

/// Writes some data to the image, and returns the names of the objects that a delete must remove.
pub fn write_some_data(pool: &Pool, image: &str, id: &str) -> Result<[String; 3]> {
    pool.open(image)?.write(0, &[0xa5; 4096])?;
    let data = format!("rbd_data.{id}.{:016x}", 0);
    if !pool.has_object(&data)? {
        return Err(format!("image {image} does not keep its data in {data}").into());
    }
    Ok([data, format!("rbd_header.{id}"), format!("rbd_id.{image}")])
}

/// Waits until the trash is empty and the objects are gone, and returns that moment.
pub fn wait_until_free(meter: &Meter, pool: &Pool, mut objects: &[String]) -> Result<Instant> {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        let has_trash = pool.has_trash()?;
        meter.discount(has_trash.is_some());
        if has_trash != Some(true) {
            // The moment is taken first, because the time to look for the objects must not count against the contender.
            let moment = Instant::now();
            objects = from_first_present(meter, pool, objects)?;
            if objects.is_empty() {
                return Ok(moment);
            }
        }
        sleep(POLL);
    }
    Err(format!("the space is not free after {TIMEOUT:?}").into())
}

/// Waits until the objects are gone, even if the trash still has other entries.
pub fn wait_until_gone(meter: &Meter, pool: &Pool, objects: &[String]) -> Result<()> {
    let start = Instant::now();
    while !from_first_present(meter, pool, objects)?.is_empty() {
        if start.elapsed() > TIMEOUT {
            return Err(format!("the space is not free after {TIMEOUT:?}").into());
        }
        sleep(POLL);
    }
    Ok(())
}

fn from_first_present<'a>(meter: &Meter, pool: &Pool, objects: &'a [String]) -> Result<&'a [String]> {
    for (index, object) in objects.iter().enumerate() {
        let is_present = pool.has_object(object)?;
        meter.discount(is_present);
        if is_present {
            return Ok(&objects[index..]);
        }
    }
    Ok(&[])
}
