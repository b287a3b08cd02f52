# From Ginkgo's JSON reports: a line for each outcome, and for each reason to skip, with the number of tests.
# Tests that a part has left to another have no reason. One that has run twice counts once, by its worst run.
def name: .ContainerHierarchyTexts + [.LeafNodeText] | join(" ");
[.[][].SpecReports[] | select(.LeafNodeType == "It" and (.State != "skipped" or .Failure.Message))]
| [group_by(name)[] | max_by({skipped: 0, passed: 1}[.State] // 2)
  | if .State == "passed" then "passed"
    elif .State == "skipped" then "skipped: \(.Failure.Message)"
    else "\(.State): \(name)" end]
| group_by(.)[] | "\(length)\t\(.[0])"
