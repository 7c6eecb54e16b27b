use super::{HeldData::*, Source::*, Step::*, *};

const STORED: CollectionState = CollectionState {
    is_known: true,
    is_invalidated: false,
    lacks_changes: false,
    current_with: Cache,
    is_the_nodes: true,
    is_built_in: true,
    has_client: true,
};
const UNKNOWN: CollectionState = CollectionState { is_known: false, ..STORED };
const CURRENT: CollectionState = CollectionState { current_with: Cloud, ..STORED };
const INVALIDATED: CollectionState = CollectionState { is_invalidated: true, ..STORED };
const OF_A_POD: CollectionState = CollectionState { is_the_nodes: false, ..STORED };

fn answered(code: u16) -> Failure {
    StatusCode::from_u16(code).unwrap().into()
}

fn broken() -> Failure {
    Failure::Broken(upstream::Error::Stalled)
}

fn pause_of(reaction: Reaction) -> f32 {
    match reaction {
        Reaction::Retry { pause, .. } | Reaction::Refused(Refusal { pause, .. }) => pause.as_secs_f32(),
        Reaction::FallBack => panic!("it has no pause"),
    }
}

#[test]
fn the_steps_of_an_attempt() {
    let (short, longer) = (CatchUp { seconds: 1 }, CatchUp { seconds: 3 });
    let attempts: [(_, _, &[_]); 9] = [
        ("a first list", Cloud, &[(UNKNOWN, HeadStart), (UNKNOWN, List), (CURRENT, Watch), (CURRENT, Watch)]),
        ("a head start", Cloud, &[(UNKNOWN, HeadStart), (STORED, short), (CURRENT, Watch)]),
        ("a list at an old version", Cloud, &[(UNKNOWN, HeadStart), (UNKNOWN, List), (STORED, short)]),
        ("a busy resume", Cloud, &[(STORED, short), (STORED, longer), (STORED, longer), (CURRENT, Watch)]),
        ("a feed that stayed current", Cloud, &[(CURRENT, Watch)]),
        ("after an etcd restore", Cloud, &[(INVALIDATED, List), (CURRENT, Watch)]),
        ("a wider view", Cloud, &[(CollectionState { lacks_changes: true, ..CURRENT }, List), (CURRENT, Watch)]),
        ("a first list on site", Coordinator, &[(UNKNOWN, List), (STORED, Watch)]),
        ("a resume on site", Coordinator, &[(STORED, Watch)]),
    ];
    let mut machine = FeedMachine::default();
    for (name, source, steps) in attempts {
        machine.handle_start();
        for &(collection, step) in steps {
            assert_eq!(machine.poll_step(source, collection), step, "{name}");
        }
    }
}

#[test]
fn only_a_410_makes_it_list_again_and_it_does_until_a_list_has_come() {
    let mut machine = FeedMachine::default();
    let mut after = |failure: Failure| {
        machine.handle_failure(Cloud, &failure, STORED, 1.0);
        machine.handle_start();
        machine.poll_step(Coordinator, STORED)
    };
    assert_eq!(
        [broken(), answered(500), answered(403), answered(410), broken()].map(&mut after),
        [Watch, Watch, Watch, List, List]
    );
    machine.handle_list();
    machine.handle_start();
    assert_eq!(machine.poll_step(Coordinator, STORED), Watch);
}

#[test]
fn what_a_passing_failure_means_the_first_and_the_second_time() {
    let retry = |millis, is_reported, is_failing| Reaction::Retry {
        pause: Duration::from_millis(millis),
        is_reported,
        is_failing,
    };
    for (failure, first, second) in [
        (broken(), retry(0, true, false), retry(500, true, true)),
        (answered(503), retry(0, true, false), retry(500, true, true)),
        (Malformed::new("cut short").into(), retry(0, true, false), retry(500, true, true)),
        (answered(410), retry(0, false, false), retry(500, true, false)),
    ] {
        let mut machine = FeedMachine::default();
        assert_eq!(
            [(); 2].map(|()| machine.handle_failure(Cloud, &failure, STORED, 1.0)),
            [first, second],
            "{failure:?}"
        );
    }
}

#[test]
fn what_a_refusal_means() {
    let unasked = CollectionState { has_client: false, ..UNKNOWN };
    let aggregated = CollectionState { is_built_in: false, ..UNKNOWN };
    for (failure, collection, code, seconds, is_reported, dismisses_watchers, held) in [
        (answered(403), STORED, 403, 1, true, true, DropIfRevoked),
        (answered(404), OF_A_POD, 404, 1, true, true, DropIfRevoked),
        (answered(403), UNKNOWN, 403, 1, true, true, Keep),
        (answered(404), unasked, 404, 1, false, true, Keep),
        (answered(401), STORED, 401, 1, true, false, Keep),
        (answered(401), OF_A_POD, 401, 1, true, true, Keep),
        (answered(429), OF_A_POD, 429, 1, true, false, Keep),
        (upstream::Error::TooLarge.into(), OF_A_POD, 413, 3600, false, true, Drop),
        (upstream::Error::TooLarge.into(), STORED, 413, 3600, false, true, DropIfRevoked),
        (Malformed::new("no list").into(), aggregated, 406, 3600, false, true, Keep),
    ] {
        let code = StatusCode::from_u16(code).unwrap();
        let expected = Refusal { code, pause: SECOND * seconds, is_reported, dismisses_watchers, held };
        let found = FeedMachine::default().handle_failure(Cloud, &failure, collection, 1.0);
        assert_eq!(found, Reaction::Refused(expected), "{collection:?}");
    }
}

#[test]
fn pauses_double_up_to_a_limit_that_depends_on_the_cause() {
    for (failure, collection, expected) in [
        (broken(), STORED, [0.0, 1.0, 4.0, 4.0, 30.0]),
        (answered(429), STORED, [1.0, 1.0, 4.0, 4.0, 30.0]),
        (answered(403), STORED, [1.0, 1.0, 5.0, 1024.0, 1024.0]),
        (answered(403), UNKNOWN, [1.0, 1.0, 256.0, 1024.0, 1024.0]),
    ] {
        let mut machine = FeedMachine::default();
        let pauses =
            Vec::from_iter((0..20).map(|_| pause_of(machine.handle_failure(Cloud, &failure, collection, 1.0))));
        assert_eq!([1, 3, 11, 19, 20].map(|nth| pauses[nth - 1]), expected, "{failure:?}");
        assert_eq!(pause_of(machine.handle_failure(Cloud, &answered(401), STORED, 0.0)), 512.0);
        assert!(machine.handle_success() && !machine.handle_success());
        assert_eq!(pause_of(machine.handle_failure(Cloud, &broken(), STORED, 1.0)), 0.0);
    }
}

#[test]
fn the_cloud_takes_over_from_a_coordinator_that_refuses_or_fails_three_times() {
    let falls_back = |machine: &mut FeedMachine, failure| {
        machine.handle_failure(Coordinator, &failure, STORED, 1.0) == Reaction::FallBack
    };
    assert!(falls_back(&mut FeedMachine::default(), answered(503)));
    let mut machine = FeedMachine::default();
    assert_eq!(
        [broken(), answered(410), broken()].map(|failure| falls_back(&mut machine, failure)),
        [false, false, true]
    );
}

#[test]
fn a_refusal_must_last_on_one_run_of_the_server() {
    let start = Instant::now();
    let mut machine = FeedMachine::default();
    for (second, epoch, collection, expected) in [
        (0, 1, STORED, Grace::Running),
        (9, 1, STORED, Grace::Running),
        (10, 1, STORED, Grace::OverUnlessNeeded),
        (10, 1, OF_A_POD, Grace::Over),
        (30, 1, STORED, Grace::Over),
        (31, 2, STORED, Grace::Running),
    ] {
        assert_eq!(machine.grace(start + SECOND * second, epoch, collection), expected, "at {second} s");
    }
    assert_eq!(machine.poll_step(Cloud, UNKNOWN), List, "the coordinator must not undo a refusal");
    machine.handle_success();
    assert_eq!(machine.grace(start + SECOND * 100, 2, STORED), Grace::Running);
}

#[test]
fn a_retry_after_is_the_least_pause_and_what_is_held_is_served_meanwhile() {
    let deferred = Failure::Broken(upstream::Error::Deferred(StatusCode::TOO_MANY_REQUESTS, SECOND * 8));
    let react =
        |source, collection, random| FeedMachine::default().handle_failure(source, &deferred, collection, random);
    assert_eq!(react(Cloud, STORED, 0.0), Reaction::Retry { pause: SECOND * 8, is_reported: true, is_failing: true });
    assert_eq!(pause_of(react(Cloud, STORED, 1.0)), 16.0);
    assert!(matches!(react(Cloud, UNKNOWN, 0.5), Reaction::Refused(Refusal { pause, .. }) if pause == SECOND * 12));
    assert_eq!(react(Coordinator, STORED, 0.0), Reaction::FallBack);
}
