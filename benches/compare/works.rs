//! The benchmarks of the controller. Each function makes one run, and creates what the run needs before the measurement
//! starts.

use std::time::Instant;

use crate::Result;
use crate::contender::{Contender, Provisioner, Source, Volume};
use crate::meter::{Meter, Turn};
use crate::space;
use crate::timing::{Timing, call_each, timed};

/// A function that makes one run of a benchmark. Its last argument is the number of calls.
pub type Work = fn(&Meter, &Contender, usize) -> Result<Turn>;

pub const BURST_CALLERS: usize = 32;

pub fn new_volumes(provisioner: &dyn Provisioner, count: usize) -> Result<Vec<Volume>> {
    let results = call_each(&vec![Source::Blank; count], BURST_CALLERS, |source| provisioner.create(*source));
    results.into_iter().map(|(volume, _)| volume).collect()
}

fn create_from(meter: &Meter, contender: &Contender, sources: &[Source<'_>], callers: usize) -> Result<Turn> {
    let provisioner = &*contender.provisioner;
    meter.measure(contender.process, || Timing::of(sources, callers, |source| provisioner.create(*source)))
}

pub fn create(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    create_from(meter, contender, &vec![Source::Blank; calls], 1)
}

pub fn create_burst(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    create_from(meter, contender, &vec![Source::Blank; calls], BURST_CALLERS)
}

pub fn snapshot(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let provisioner = &*contender.provisioner;
    let volumes = new_volumes(provisioner, calls)?;
    meter.measure(contender.process, || Timing::of(&volumes, 1, |volume| provisioner.snapshot(volume)))
}

pub fn snapshot_burst(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let provisioner = &*contender.provisioner;
    let volumes = new_volumes(provisioner, calls)?;
    meter.measure(contender.process, || Timing::of(&volumes, calls, |volume| provisioner.snapshot(volume)))
}

pub fn clone_burst(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let golden = contender.provisioner.create(Source::Blank)?;
    create_from(meter, contender, &vec![Source::Volume(&golden); calls], calls)
}

pub fn restore(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let snapshot = contender.provisioner.snapshot(&contender.provisioner.create(Source::Blank)?)?;
    create_from(meter, contender, &vec![Source::Snapshot(&snapshot); calls], 1)
}

pub fn clone(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let volumes = new_volumes(&*contender.provisioner, calls)?;
    create_from(meter, contender, &volumes.iter().map(Source::Volume).collect::<Vec<_>>(), 1)
}

/// Measures deletes one after another. Each purge ends before the next call, so that the purge does not slow that call
/// down.
pub fn delete(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let volumes = new_volumes(&*contender.provisioner, calls)?;
    meter.measure(contender.process, || {
        let mut timing = Timing::default();
        for volume in &volumes {
            timing.add(timed(|| contender.provisioner.delete(volume)))?;
            contender.provisioner.purge()?;
            space::wait_until_free(meter, &contender.pool, &[])?;
        }
        Ok(timing)
    })
}

pub fn delete_burst(meter: &Meter, contender: &Contender, calls: usize) -> Result<Turn> {
    let (provisioner, pool) = (&*contender.provisioner, &contender.pool);
    let older = pool.images()?;
    let volumes = new_volumes(provisioner, calls)?;
    let images: Vec<_> = pool.images()?.into_iter().filter(|(name, _)| !older.contains_key(name)).collect();
    if images.len() != calls {
        return Err(format!("{calls} volumes have made {} images in pool {}", images.len(), pool.name).into());
    }
    let occupied = call_each(&images, BURST_CALLERS, |(name, id)| space::write_some_data(pool, name, id));
    let objects = occupied.into_iter().map(|(objects, _)| objects).collect::<Result<Vec<_>>>()?.concat();
    meter.measure(contender.process, || {
        let start = Instant::now();
        let timing = Timing::of(&volumes, BURST_CALLERS, |volume| provisioner.delete_and_purge(volume))?;
        let free = space::wait_until_free(meter, pool, &objects)?;
        Ok(Timing { seconds: (free - start).as_secs_f64(), ..timing })
    })
}
