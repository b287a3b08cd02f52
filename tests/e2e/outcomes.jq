# From Ginkgo's JSON reports: a line for each outcome, and for each reason to skip, with the number of tests.
# Tests that a part has left to another have no reason.
[.[][].SpecReports[] | select(.LeafNodeType == "It" and (.State != "skipped" or .Failure.Message))
  | if .State == "passed" then "passed"
    elif .State == "skipped" then "skipped: \(.Failure.Message)"
    else "\(.State): \(.ContainerHierarchyTexts + [.LeafNodeText] | join(" "))" end]
| group_by(.)[] | "\(length)\t\(.[0])"
