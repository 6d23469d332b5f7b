//! Reading result files, which may be of any age, from anywhere, or edited by hand.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::{Deserializer, Value};

use super::{
    Case, FORMAT, FORMAT_VERSION, Figures, Kind, Outcome, Report, Results, SCHEMES, Setting,
    VERBUS, Work,
};

/// A hundred times a full kit's.
const LEN_MAX: u64 = 32 << 20;
/// The page compares each case with each other.
const CASES_MAX: usize = 5000;
/// No real figure is outside this range, other than 0.
const FIGURES: std::ops::RangeInclusive<f64> = 1e-18..=1e18;

const FOREIGN: &str = "it holds no results of `verbus bench kit` or `verbus bench --json`";

pub fn read_file(path: &Path) -> Result<Results, String> {
    let results = text_of(path)
        .and_then(|text| parse(&text))
        .and_then(checked);
    results.map_err(|fault| format!("cannot read {}: {fault}", path.display()))
}

/// Runs of one name take their files' names, or failing that their places in the list.
pub fn read_files(paths: &[PathBuf]) -> Result<Vec<Results>, String> {
    let mut runs = paths
        .iter()
        .map(|path| read_file(path))
        .collect::<Result<Vec<_>, _>>()?;
    for is_by_place in [false, true] {
        let names: Vec<_> = runs.iter().map(|run| run.name.clone()).collect();
        for (index, (Results { name, .. }, path)) in runs.iter_mut().zip(paths).enumerate() {
            if name.trim().is_empty() || names.iter().filter(|it| *it == name).count() > 1 {
                *name = match is_by_place {
                    false => path
                        .file_stem()
                        .unwrap_or_default()
                        .to_string_lossy()
                        .into(),
                    true => format!("{name} ({})", index + 1),
                };
            }
        }
    }
    Ok(runs)
}

fn text_of(path: &Path) -> Result<String, String> {
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path).map_err(|cause| cause.to_string())?),
    };
    let mut bytes = Vec::new();
    let read = source.take(LEN_MAX + 1).read_to_end(&mut bytes);
    if read.map_err(|cause| cause.to_string())? as u64 > LEN_MAX {
        return Err(format!(
            "it is over {} MiB, which no result file is",
            LEN_MAX >> 20
        ));
    }
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; unpack it, or save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn parse(text: &str) -> Result<Results, String> {
    let values = Deserializer::from_str(text).into_iter::<Value>();
    let values = values
        .collect::<Result<Vec<_>, _>>()
        .map_err(|cause| match cause.is_eof() {
            true => format!("it is cut short: {cause}"),
            false => format!("it is not valid JSON: {cause}"),
        })?;
    // From the text again, so that an error has its line.
    let damaged = |cause| format!("it is damaged: {cause}");
    match &values[..] {
        [] => Err("it is empty".into()),
        [kit] if kit["format"] == FORMAT => {
            check_version(kit)?;
            serde_json::from_str(text).map_err(damaged)
        }
        all if all.iter().any(|value| value["format"] == FORMAT) => {
            Err("it holds more than one kit's results; give each a file of its own".into())
        }
        all if all.iter().all(|value| {
            value
                .get("benchmark")
                .and(value.get("msgs_per_s"))
                .is_some()
        }) =>
        {
            all.iter().try_for_each(check_version)?;
            let reports = Deserializer::from_str(text).into_iter();
            reports
                .collect::<Result<_, _>>()
                .map(of_single_runs)
                .map_err(damaged)
        }
        _ => Err(FOREIGN.into()),
    }
}

fn check_version(value: &Value) -> Result<(), String> {
    let version = &value["format_version"];
    match version.as_u64() {
        Some(number) if number > FORMAT_VERSION.into() => Err(format!(
            "it is in version {number} of the format, and this verbus reads up to {FORMAT_VERSION}; use a later one"
        )),
        Some(1..) => Ok(()),
        _ => Err(format!(
            "its `format_version` is {version}, and must be a whole number from 1"
        )),
    }
}

fn of_single_runs(reports: Vec<Report>) -> Results {
    let case = |report: Report| {
        let scheme = report
            .address
            .split(':')
            .next()
            .unwrap_or_default()
            .trim()
            .to_lowercase();
        let known = SCHEMES.iter().find(|(_, known)| *known == scheme);
        let mut fabric = known.map_or(&*scheme, |(name, _)| name).to_owned();
        // What else sets a run apart makes it a line of its own.
        let query = report.address.split_once('?').unwrap_or_default().1;
        let marks = query
            .split('&')
            .filter(|it| !matches!(*it, "" | "wait=spin"))
            .map(String::from);
        let marks = marks.chain((report.batch > 1).then(|| format!("batch={}", report.batch)));
        let means = match report.benchmark {
            Kind::Latency if report.request => Some("requests"),
            Kind::Get => Some("get"),
            Kind::Put => Some("put"),
            _ => None,
        };
        let marks: Vec<_> = marks.chain(means.map(String::from)).collect();
        if !marks.is_empty() {
            fabric = format!("{fabric}?{}", marks.join("&"));
        }
        let setting = Setting {
            fabric,
            work: match report.benchmark {
                Kind::Latency if report.requested_msgs_per_s.is_some() => Work::Paced,
                Kind::Latency => Work::Latency,
                Kind::Rate | Kind::Get | Kind::Put => Work::Rate,
                Kind::Fanout => Work::Fanout,
                Kind::Duplex => Work::Duplex,
                Kind::Requests if report.lanes > 1 => Work::Lanes,
                Kind::Requests => Work::Peers,
            },
            tool: VERBUS.into(),
            size: report.size,
            lanes: report.lanes,
            peers: report.subscribers.max(report.clients),
            requested_msgs_per_s: report.requested_msgs_per_s,
        };
        let is_group = matches!(&*scheme, "udp" | "rdma+mc");
        let outcome = Outcome::Measured(Figures::of(report).on_link(&setting, is_group, None));
        Case::new(setting, outcome)
    };
    Results {
        complete: true,
        emulated: reports.iter().any(|report| report.emulated),
        cases: reports.into_iter().map(case).collect(),
        ..Results::default()
    }
}

/// Refuses figures that no run can have produced, which would make a misleading plot.
fn checked(mut results: Results) -> Result<Results, String> {
    if results.cases.len() > CASES_MAX || results.thresholds.len() > CASES_MAX {
        return Err(format!("it has over {CASES_MAX} cases; split it"));
    } else if results
        .link_gbps
        .is_some_and(|gbps| !FIGURES.contains(&gbps))
    {
        return Err("its `link_gbps` is no rate of a link; give one above 0, or null".into());
    }
    for (index, case) in results.cases.iter().enumerate() {
        let Case { setting, .. } = case;
        let is_repeat = results.cases[..index]
            .iter()
            .any(|earlier| earlier.setting == *setting);
        let repeat =
            is_repeat.then_some("is there twice; to compare runs, give each a file of its own");
        if let Some(fault) = repeat.or_else(|| fault_in(case)) {
            return Err(format!("case {} ({setting}) {fault}", index + 1));
        }
    }
    // Earlier releases stored every percentile, however few the samples.
    for case in &mut results.cases {
        if let Outcome::Measured(Figures {
            messages,
            round_trip: Some(times),
            ..
        }) = &mut case.outcome
        {
            times.min_ns = times.min_ns.or(times
                .percentiles
                .first()
                .filter(|it| it.0 == 0.0)
                .map(|it| it.1));
            *times = times.clone().supported_by(*messages);
        }
    }
    results.emulated |= results.hosts.iter().any(|host| host.is_emulated());
    Ok(results)
}

fn fault_in(case: &Case) -> Option<&'static str> {
    let (setting, figures) = (&case.setting, case.figures()?);
    let rates = [figures.msgs_per_s, figures.gbps].into_iter();
    let mut rates = rates
        .chain(figures.link_share)
        .chain(setting.requested_msgs_per_s);
    if !rates.all(|rate| rate == 0.0 || FIGURES.contains(&rate)) {
        return Some("has a rate or a share that is negative or out of range");
    } else if setting.lanes == 0 || setting.peers == 0 {
        return Some("has no lanes or no peers");
    }
    let Some(times) = &figures.round_trip else {
        return setting.work.is_latency().then_some("has no `round_trip`");
    };
    let points = &times.percentiles;
    let is_sound = [
        Some(times.p50_ns),
        times.p99_ns,
        times.p999_ns,
        Some(times.max_ns),
    ]
    .iter()
    .flatten()
    .is_sorted()
        && points.is_sorted_by(|one, next| one.0 < next.0 && one.1 <= next.1)
        && points
            .iter()
            .all(|(percentile, _)| (0.0..100.0).contains(percentile));
    (!is_sound).then_some("has percentiles that are out of order, or not from 0 to below 100")
}
